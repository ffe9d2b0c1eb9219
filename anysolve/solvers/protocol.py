"""The questions that every factorisation answers. Derivatives and statistics use only these."""

from dataclasses import dataclass
from typing import Protocol

from ..backends import Array
from .design import Columns

#: The rungs of the ladder, lowest first.
RUNGS = ("cholesky", "qr", "pinv", "svd")


@dataclass(slots=True)
class Options:
    """How to factor."""

    method: str = "auto"
    rcond: float | None = None
    #: Give NaN for members that hold a NaN or an infinity, where otherwise they are refused.
    propagate: bool = False
    #: The factor itself must be accurate, not just good enough to refine a solution with.
    statistics: bool = False
    #: Report the sums of squares and the geometry that a `Fit` keeps.
    regression: bool = False
    #: Whether a numerically singular matrix is cut to its rank.
    cut: bool = True
    #: Whether a single-precision Gram matrix may serve as the preconditioner.
    single: bool = True
    #: Whether to warn of a solution with fewer than two digits.
    warn: bool = True


@dataclass(slots=True)
class Request:
    """Solve (AᴴWA + λI) x = AᴴW·targets + forcing. Either term may be absent."""

    targets: Columns | None
    #: The spacing of the floats that x will be rounded to.
    rounding: float
    forcing: Array = None
    precise: bool = False
    propagate: bool = False
    #: These are the targets that the factorisation saw, so it may use what it kept of them.
    seeded: bool = False
    #: Also return targets - A x.
    residual: bool = False
    #: The residual is the answer, so it is its relative error that counts.
    dual: bool = False

    @property
    def width(self) -> int:
        return int(self.forcing.shape[2]) if self.targets is None else self.targets.width


@dataclass(slots=True)
class Solved:
    """A solution in the caller's units. Fields after `x` are (B, 1, k) unless noted."""

    x: Array
    #: The estimated relative error of x.
    error: Array
    rss: Array
    #: The weighted sum of squares of the targets, about their mean if there is an intercept.
    total: Array
    #: The fitted value at the design's shift, free of the intercept's cancellation.
    level: Array
    #: (B, m, k), on request.
    residual: Array
    #: Whether some finite problem has fewer than two digits left.
    doubtful: bool


@dataclass(slots=True)
class Geometry:
    """What statistics need from a factorisation, with p = min(m, n)."""

    #: (B, n, p). root·rootᴴ is a generalised inverse of the Gram matrix of the shifted columns.
    root: Array
    #: (B, 1, n): what was subtracted from each column; 0 for the intercept's.
    shift: Array
    #: (B, p, n): every column in terms of the `pivots`. None where no column depends on others.
    aliases: Array = None
    #: (B, p): the independent columns. Entries past the rank match zero rows of `aliases`.
    pivots: Array = None


class Factor(Protocol):
    """A factorisation of a batch. `rank` is (B, 1, 1), and `cond` the same as a figure."""

    @property
    def rank(self) -> Array: ...

    @property
    def cond(self) -> Array: ...

    @property
    def method(self) -> str: ...

    @property
    def deficient(self) -> bool:
        """Whether some member has a null space."""
        ...

    def solve(self, request: Request) -> Solved: ...

    def geometry(self) -> Geometry: ...

    def pseudo_inverse(self) -> Array:
        """(B, n, m), for a matrix with no weights, ridge or intercept."""
        ...
