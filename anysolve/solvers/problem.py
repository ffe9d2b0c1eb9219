"""What is solved: minimise ‖√W(b - Ax)‖² + Σ λⱼ|xⱼ|² - 2·Re(cᴴx), for a batch of members.

Every array is (members, rows, columns), where a first axis of 1 is shared by all members. The
caller's arrays are never copied: `passes.py` reads them a block at a time, in the working
coordinates of `coordinates.py`.
"""

import math
from typing import Any, NamedTuple

from ..backends import Array, Backend, DType
from .batching import subset


class Columns(NamedTuple):
    """A (B, m, c) array of the caller's, read as `data * scale - shift`."""

    data: Array
    #: Which members of `data` these are; None for all.
    members: Array = None
    scale: Array = None
    shift: Array = None
    #: What rounding took from `data`, if it was computed. Only extended precision reads it.
    low: Array = None

    @property
    def width(self) -> int:
        return int(self.data.shape[2])

    @property
    def batch(self) -> int:
        parts = self.data if self.members is None else self.members, self.scale, self.shift
        return max([int(part.shape[0]) for part in parts if part is not None])

    def only(self, rows: slice) -> "Columns":
        return self._replace(data=self.data[:, rows, :])

    def subset(self, backend: Backend, index: Array) -> "Columns":
        """Members are named and not gathered, which would copy them."""
        members = None
        if self.data.shape[0] != 1:
            members = index if self.members is None else backend.take(self.members, index)
        scale, shift = subset(backend, (self.scale, self.shift), index)
        return self._replace(members=members, scale=scale, shift=shift)


class Problem(NamedTuple):
    """The matrix [√W·A; √λ] of each member. With an intercept, A starts with a column of ones."""

    backend: Backend
    batch: int
    matrix: Columns
    #: The working dtype and its eps: double precision wherever the device has it.
    dtype: DType
    eps: float
    #: The eps of the coarsest column as it was given, and (B, n, 1) of each if they differ.
    rounding: float
    column_rounding: Array = None
    weights: Columns | None = None
    #: (B, n, 1): λ for each working coefficient.
    penalty: Array = None
    intercept: bool = False
    #: For rows that were shifted and then mixed (whitened, or reduced to a triangle): what became
    #: of the ones, the same rows mixed without weights, and the mixing's relative error.
    constant: Columns | None = None
    unweighted: "Problem | None" = None
    backward_error: float = 0.0
    #: Where that is from float32 products of only the strong columns (`weak.py`), their 1/σₙ.
    single_gain: float = math.inf
    #: Rows of zero weight are read as zeros, because they hold NaN or extreme values.
    masked: bool = False
    #: The features differ in their penalty; and the ridge's rows, not a transpose, make it tall.
    uneven_ridge: bool = False
    stacked_ridge: bool = False
    #: It is the transpose of a wide problem, so its own coefficients are not the caller's.
    is_dual: bool = False
    #: Float32 values are squared in working precision, since an F test takes a difference of sums.
    exact_squares: bool = False

    @classmethod
    def of(
        cls,
        backend: Backend,
        batch: int,
        matrix: Columns,
        weights: Array = None,
        ridge: Array = None,
        *,
        complex_: bool = False,
        intercept: bool = False,
    ) -> "Problem":
        dtype = backend.floating(double=True, complex_=complex_)
        eps, rounding = backend.eps(dtype), backend.eps(matrix.data.dtype)
        given = None if weights is None else Columns(weights)
        problem = cls(backend, batch, matrix, dtype, eps, rounding, None, given, None, intercept)
        return problem if ridge is None else problem.with_ridge(ridge)

    def with_ridge(self, ridge: Array) -> "Problem":
        """λ as (B, 1, 1), as one for each feature, or None. The intercept has none."""
        if ridge is None:
            return self
        xp, ridge = self.backend.xp, self.backend.cast(ridge, self.real_dtype)
        penalty = xp.broadcast_to(ridge, (ridge.shape[0], self.matrix.width, 1))
        if self.intercept:
            penalty = xp.concat([xp.zeros_like(ridge[:, :1, :]), penalty], axis=1)
        return self._replace(penalty=penalty, uneven_ridge=ridge.shape[1] > 1)

    @property
    def rows(self) -> int:
        return int(self.matrix.data.shape[1])

    @property
    def columns(self) -> int:
        """Counting the intercept."""
        return int(self.matrix.data.shape[2]) + self.intercept

    @property
    def real_dtype(self) -> DType:
        return self.backend.floating(double=True)

    @property
    def ridge(self) -> Array:
        """(B, 1, 1): each member's largest penalty; None if there is none."""
        if self.penalty is None or not self.uneven_ridge:
            return self.feature_ridges
        return self.backend.xp.max(self.penalty, axis=1, keepdims=True)

    @property
    def feature_ridges(self) -> Array:
        """The penalty of each feature, or (B, 1, 1) where they share one; None if there is none."""
        if self.penalty is None:
            return None
        return self.penalty[:, self.intercept if self.uneven_ridge else -1 :, :]

    @property
    def is_wide(self) -> bool:
        _, rows, features = self.matrix.data.shape
        return rows < features + self.intercept and not self.stacked_ridge

    @property
    def largest_rank(self) -> int:
        return self.rows if self.is_wide else self.columns

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None or self.unweighted is not None

    def distinct(self, targets: Columns | None = None) -> int:
        """How many members differ in their rows, as opposed to their ridge."""
        if self.batch == 1:
            return 1
        parts = self.matrix, self.weights, self.constant, targets
        return max([part.batch for part in parts if part is not None])

    def only(self, rows: slice) -> "Problem":
        parts = {name: getattr(self, name) for name in ("matrix", "weights", "constant")}
        return self._replace(**{name: part and part.only(rows) for name, part in parts.items()})

    def subset(self, backend: Backend, index: Array) -> "Problem":
        fields: tuple[Any, ...] = subset(backend, tuple(self), index)
        return Problem(*fields)._replace(batch=int(index.shape[0]))


class RightHandSide(NamedTuple):
    """The targets b and the linear term c, in working coordinates. Either may be absent."""

    targets: Columns | None = None
    linear: Array = None
    #: What both were multiplied by, to keep their squares in range.
    scale: Array = None
    #: AᴴWb and ‖√W·b‖², once a pass has found them.
    moments: Array = None
    squares: Array = None
    #: For the dual of a wide problem: that problem's own, and what rounding took from `linear`.
    primal: "RightHandSide | None" = None
    linear_low: Array = None

    @property
    def original(self) -> "RightHandSide":
        """The one that holds the caller's targets."""
        return self if self.primal is None else self.primal

    @property
    def level(self) -> Array:
        """The shift of the targets, or None."""
        return None if self.targets is None else self.targets.shift

    @property
    def normal(self) -> Array:
        """The right-hand side of the normal equations, AᴴWb + c."""
        if self.linear is None or self.targets is None:
            return self.moments if self.linear is None else self.linear
        return self.moments + self.linear
