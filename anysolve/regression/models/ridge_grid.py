"""The penalties that cross-validation tries, and what leave-one-out and folds have in common."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...arguments import arrays as inputs
from ...arguments.evaluation import evaluate
from ...arguments.layout import Layout, batch_shape
from ...backends import NUMPY, Array, Backend
from ...solvers import (
    INPUT_ULPS,
    WORKING_ULPS,
    Block,
    Columns,
    Problem,
    about_mean,
    centre,
    centred,
    or_one,
    stack,
)
from ..data import Data
from ..rows import residuals
from ..solving import solve

#: The estimated relative error allowed in a held-out error, for single and for double precision.
TOLERANCE = 1e-4, 1e-7
#: The elements of an array that has a column for each target and ridge: 32 MB.
_ELEMENTS = 1 << 22


def check_ridges(backend: Backend, ridges: Any, name: str = "ridges") -> Array:
    xp = backend.xp
    path = backend.cast(
        backend.detach(inputs.small_parameter(backend, name, ridges)), backend.floating(double=True)
    )
    if path.ndim > 1 or 0 in path.shape or backend.flags(~((path > 0) & xp.isfinite(path)))[0]:
        raise ValueError(f"{name} must be a flat, non-empty list of finite penalties, each over 0.")
    return xp.reshape(path, (-1,))


def check_ridge_weights(data: Data, ridge_weights: Any) -> np.ndarray | None:
    """(n,), on the host."""
    if ridge_weights is None:
        return None
    weights = inputs.penalty_matrix(NUMPY, data.X, np.ones((1, 1)), _on_host(ridge_weights))
    if weights.ndim > 2:
        raise ValueError(
            f"ridge_weights has shape {weights.shape[:-1]}, but choosing a ridge takes one weight "
            "a column for all batch members. Call fit_ridge_cv once for each set of weights."
        )
    return np.asarray(weights[:, 0])


def _on_host(value: Any) -> Array:
    return inputs.small_parameter(NUMPY, "ridge_weights", value)


class Grid(NamedTuple):
    #: (L,), on the data's device.
    ridges: Array
    intercept: bool
    #: (n,), on the host: what multiplies each column's penalty. None for ones.
    weights: np.ndarray | None = None

    @property
    def free(self) -> np.ndarray:
        """The features that have no penalty."""
        return np.flatnonzero([] if self.weights is None else self.weights == 0)

    def penalised(self, problem: Problem) -> Array:
        """(1, n, 1): 1 for each feature that has a penalty, else 0."""
        mask = np.ones((1, problem.matrix.width, 1))
        mask[:, self.free] = 0
        return problem.backend.asarray(mask, problem.dtype)

    def measure(
        self, data: Data, route: Callable[[Problem, Columns, Array], Sequence[Array]]
    ) -> Sequence[Array]:
        """`route(problem, targets, ridges)`, with the caller's batch axes on its results.

        The ridges are (1, 1, L). The rows are shifted, and the features scaled so that all the
        penalised ones have the same penalty.
        """
        if data.X.shape[-2] < 2 or data.X.shape[-1] == 0:
            raise ValueError(
                f"X has shape {tuple(data.X.shape)}, but choosing a ridge needs a feature and "
                "more than 1 sample."
            )

        def run(backend: Backend, *given: Array) -> Sequence[Array]:
            layout, scale = Layout(backend, batch_shape(*given), ()), None
            X, y, weights, ridges = map(layout.members, given)
            if self.weights is not None:
                roots = np.sqrt(np.where(self.weights > 0, self.weights, 1))
                scale = backend.asarray(1 / roots[None, None, :], ridges.dtype)
            matrix = Columns(X, scale=scale)
            problem = Problem.of(backend, layout.count, matrix, weights, intercept=self.intercept)
            problem = centred(problem._replace(masked=weights is not None))
            found = route(problem, centre(problem, Columns(y)), ridges)
            return [layout.restore_members(x) for x in found]

        return evaluate(run, data.X, data.y, data.weights, self.ridges[None, :])

    def refit(self, data: Data, weights: Array, X: Array, y: Array) -> Array:
        """(..., rows, k, L): the residuals at X and y of real fits that have these `weights`."""
        backend, penalty = data.backend, self.ridges[:, None, None]
        if self.weights is not None:
            penalty = penalty * backend.asarray(self.weights[:, None], penalty.dtype)

        def along_ridges(X: Array, y: Array, weights: Array = None) -> Data:
            X, y, weights = (x if x is None else x[..., None, :, :] for x in (X, y, weights))
            precision = data.precision._replace(double=True)
            return replace(data, X=X, y=y, weights=weights, precision=precision)

        training = along_ridges(data.X, data.y, weights)
        state = solve(training, intercept=self.intercept, ridge=penalty, warn=False)
        return backend.xp.moveaxis(residuals(along_ridges(X, y), state), -3, -1)


def row_weights(data: Data) -> Array:
    """(..., m, 1), in working precision."""
    backend, real = data.backend, data.backend.floating(double=True)
    if data.weights is None:
        return backend.full((data.X.shape[-2], 1), 1, real)
    return backend.cast(backend.detach(data.weights), real)


def runs(count: int, elements_each: int) -> list[slice]:
    """Even runs of targets or ridges, whose temporary arrays stay small."""
    pieces = max(min(-(-count * elements_each // _ELEMENTS), count), 1)
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def by_ridge(backend: Backend, values: Array, factors: Array) -> Array:
    """(B, p, k) times (B, p, L), as (B, p, k·L)."""
    products = values[..., None] * factors[..., None, :]
    return backend.xp.reshape(products, (*products.shape[:2], values.shape[2] * factors.shape[2]))


class Unpenalised(NamedTuple):
    """What the features without a penalty explain of the others."""

    #: (B, p, f): an orthonormal basis of them, with a zero column for each dependent one.
    basis: Array
    #: (B, n, f): that basis as combinations of the features.
    directions: Array

    @classmethod
    def of(cls, problem: Problem, grid: Grid, rows: Array, mass: Array) -> "Unpenalised":
        """`rows` are weighted and centred, or a triangle for those. `mass` is Σw."""
        backend, squares = problem.backend, problem.backend.squares(rows)
        if problem.intercept:
            squares = squares + mass * problem.matrix.shift**2
        chosen = np.arange(rows.shape[2])[:, None] == grid.free
        units = backend.asarray(chosen, rows.dtype) / or_one(backend, backend.xp.sqrt(squares)).mT
        U, values, Vh = backend.svd(rows @ units)
        rounding = min(problem.rounding, backend.eps(backend.floating(double=False)))
        cutoff = max(INPUT_ULPS * rounding, WORKING_ULPS * problem.eps) * len(grid.free) ** 0.5
        kept = values[:, None, :] > cutoff
        inverse = backend.where(kept, Vh.mT / or_one(backend, values[:, None, :]), 0.0)
        return cls(backend.where(kept, U, 0.0), units @ inverse)


def without(basis: Array, x: Array) -> Array:
    """x less its part in the span of orthonormal columns, of which there may be none."""
    return x - basis @ (basis.mT @ x) if basis.shape[2] else x


def penalised_part(
    problem: Problem, targets: Columns, grid: Grid
) -> tuple[Array, Array, Array] | None:
    """The weighted features and targets less all that is fitted without a penalty, and an
    orthonormal basis of that. None if they hold a bad value."""
    backend, xp, block = problem.backend, problem.backend.xp, Block(problem)
    matrix, values = (block.weighted(about_mean(problem, x)[0]) for x in (problem.matrix, targets))
    if any(backend.flags(~xp.isfinite(matrix), ~xp.isfinite(values))):
        return None
    roots = block.weighted(backend.full((1, problem.rows, 1), 1, problem.dtype))
    mass = backend.squares(roots)
    basis = (roots / xp.sqrt(mass))[:, :, : int(problem.intercept)]
    if not grid.free.size:
        return matrix, values, basis
    free = Unpenalised.of(problem, grid, matrix, mass).basis
    matrix = without(free, matrix) * grid.penalised(problem).mT
    return matrix, without(free, values), stack(backend, [basis, free], 2)
