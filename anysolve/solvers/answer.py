"""What a solve gives, and the questions that every factored problem answers."""

from typing import NamedTuple, Protocol

from ..backends import Array, Backend
from . import coordinates, tolerances
from .precision import Policy
from .problem import Columns, Problem, RightHandSide


class Answer(NamedTuple):
    """In the caller's units. Fields after the second are (B, 1, k), if the policy estimates."""

    x: Array
    #: (B, m, k): b - Ax, if the policy asks.
    residual: Array = None
    #: The estimated relative error of x.
    error: Array = None
    #: ‖√W(b - Ax)‖², and the same with all slopes at zero, which is NaN for a spoilt target.
    rss: Array = None
    null_rss: Array = None
    #: With an intercept, the value of Ax at the shift, free of the intercept's cancellation.
    level: Array = None


class Geometry(NamedTuple):
    """A factorisation in the caller's units, with p = min(m, n)."""

    #: (B, n, p): Z, where ZZᴴ is a generalised inverse of the Gram matrix of the shifted columns.
    inverse: Array
    #: (B, 1, n): what was subtracted from each column; 0 for the intercept's.
    shift: Array
    #: (B, p, n): every column in terms of the pivots. None where no column depends on others.
    aliases: Array = None
    #: (B, p, 1): the independent columns. Entries past the rank match zero rows of `aliases`.
    pivots: Array = None
    #: (B, n, 1): the share of each dependent column's spread that the pivots leave unexplained.
    unexplained: Array = None


class Solver(Protocol):
    """A factored batch. `rank` is (B, 1, 1), and `cond` the same as a scalar."""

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

    def solve(self, targets: Columns | None, linear: Array, policy: Policy) -> Answer:
        """For b and c in the caller's units, of which one may be None."""
        ...

    def geometry(self) -> Geometry: ...

    def pseudo_inverse(self) -> Array:
        """(B, n, m), for a matrix with no weights, ridge or intercept."""
        ...


def counts(backend: Backend, value: int | Array, batch: int = 1) -> Array:
    """(B, 1, 1) in the device's index type: a number, or the true entries of (B, n, 1)."""
    if isinstance(value, int):
        return backend.full((batch, 1, 1), value, backend.index_dtype)
    return backend.xp.sum(backend.cast(value, backend.index_dtype), axis=1, keepdims=True)


def null_rss(problem: Problem, rhs: RightHandSide, mass: Array, x: Array, rss: Array) -> Array:
    """‖√W·b‖² less what the intercept alone explains. `mass` is the squared length of the ones, and
    the scalar `rss` what the working solution x leaves."""
    backend = problem.backend
    if rhs.targets is None:
        return rhs.squares
    about_shift = total = backend.scalar(rhs.squares)
    if not backend.has_float64 and problem.penalty is None and rhs.linear is None:
        # An F test subtracts rss. Where that leaves little, the two must share their rounding.
        summed = rss + backend.inner(x, rhs.moments)
        bias = tolerances.gram_bias(problem.eps, backend.run_length(problem.columns, problem.dtype))
        agrees = abs(summed - total) <= bias * total  # as it need not if x is ill-determined
        total = backend.xp.where(agrees & (total < 2 * rss), summed, total)
    if not problem.intercept:
        return backend.batched(total)
    along_ones = rhs.moments[:, :1, :]
    about_mean = total - backend.inner(along_ones, along_ones) / backend.scalar(mass)
    is_rounding = about_mean <= tolerances.constant_spread(problem.eps) * about_shift
    return backend.batched(backend.overwrite(about_mean, is_rounding, 0.0))


def to_caller(problem: Problem, rhs: RightHandSide, working: Answer) -> Answer:
    """Undo the scaling of an answer whose intercept is at the origin already."""
    x, residual, error, *sums, level = working
    scale, weight_scale = rhs.scale, coordinates.weight_scale(problem)
    if scale is None and weight_scale is None and problem.matrix.scale is None:
        return working

    def divided(value: Array, *divisors: Array) -> Array:
        for divisor in divisors:
            value = value if value is None or divisor is None else value / divisor
        return value

    root = None if weight_scale is None else problem.backend.xp.sqrt(weight_scale)
    sums = [divided(value, root, root, scale, scale) for value in sums]
    error = error if error is None or scale is None else error + 0 * scale  # a spoilt target's NaN
    x = coordinates.rescaled(problem, x, scale)
    return Answer(x, divided(residual, scale), error, sums[0], sums[1], divided(level, scale))
