"""Pass over data again, in the coordinates of a finished fit."""

import math
from dataclasses import dataclass

from ..arguments.evaluation import evaluate
from ..arguments.layout import Layout, batch_shape
from ..backends import SINGLE, Array, Backend
from ..solvers import (
    Block,
    Columns,
    Problem,
    SingleProducts,
    Sums,
    per_row,
    spread,
    stack,
    sweep,
    take_rows,
    whitens_in_single,
)
from .data import Data
from .state import State

#: A step of up to this many ulps of the largest coefficient undoes only that rounding.
_ROUNDING_ULPS = 16


def arrays(data: Data, state: State) -> tuple[Array, ...]:
    """The arguments that `Rows.of` takes, to be passed through `evaluate`."""
    return data.X, data.y, data.weights, state.params, state.level, state.shift, state.root


def may_be_single(data: Data) -> bool:
    """Whether the device, the sizes and the precisions make float32 products worth trying."""
    backend = data.backend
    if backend.fast_float64 or data.precision.double:
        return False
    members = math.prod(batch_shape(data.X, data.y, data.weights))
    form = Columns(backend.empty((0, *data.X.shape[-2:]), data.X.dtype))
    return whitens_in_single(Problem.of(backend, members, form), data.y.shape[-1])


def in_single(backend: Backend, root: Array) -> Array:
    """(..., 1, 1): the members whose factor is a float32 one. No other fits float32 exactly."""
    xp, rounded = backend.xp, backend.cast(root, backend.floating(double=False))
    exact = xp.all(backend.cast(rounded, root.dtype) == root, axis=(-2, -1), keepdims=True)
    return exact & xp.any(root != 0, axis=(-2, -1), keepdims=True)


@dataclass
class Rows:
    layout: Layout
    problem: Problem
    targets: Columns
    #: The coefficients of the shifted columns for the shifted targets.
    params: Array
    root: Array
    #: What takes the products of size mn².
    products: Backend | SingleProducts

    @classmethod
    def of(cls, backend: Backend, *given: Array) -> "Rows":
        layout = Layout(backend, batch_shape(*given), ())
        X, y, weights, params, level, shift, root = (layout.members(x) for x in given)
        intercept = params.shape[1] > X.shape[2]
        matrix, targets = Columns(X), Columns(y)
        kinds = {"intercept": intercept, "complex_": backend.is_complex(params.dtype)}
        if intercept:
            matrix, targets = Columns(X, shift=shift[:, :, 1:]), Columns(y, shift=level)
        problem = Problem.of(backend, layout.count, matrix, weights, **kinds)
        problem, params = (
            problem._replace(masked=weights is not None),
            backend.cast(params, problem.dtype),
        )
        if intercept:
            params = stack(backend, [backend.xp.zeros_like(level), params[:, 1:, :]], 1)
        return cls(layout, problem, targets, params, root, backend)

    def residuals(self, block: Block, matrix: Array) -> Array:
        return block.read(self.targets) - self.problem.backend.matmul(
            matrix, block.pick(self.params)
        )

    def basis(self, block: Block) -> Array:
        """A block's rows in the orthonormal basis, before weighting."""
        return self.products.matmul(block.matrix(), block.pick(self.root))

    def measure(self, block: Block) -> tuple[Array, Array]:
        """`basis` and the residuals, from one reading of the block."""
        matrix = block.matrix()
        return self.products.matmul(matrix, block.pick(self.root)), self.residuals(block, matrix)

    def gradient(self) -> Array:
        """(B, p, k): XᵀWr in the orthonormal basis, where it is also the step to the solution."""
        backend = self.problem.backend

        def step(block: Block) -> Sums:
            matrix = block.matrix()
            return (backend.cross(matrix, block.times_weights(self.residuals(block, matrix))),)

        return self.root.mT @ sweep(self.problem, step, scratch=3 * self.params.shape[2])[0]

    def correction(self, *, whole: Array = False, error: Array = 0.0) -> Array:
        """What float32 took from the coefficients. It shows in the residuals of a close fit, and
        in that of a row whose leverage is near 1.

        Zero where the step is longer than rounding and their relative `error` explain, as for other
        rows than the fit's own, unless the `whole` step is wanted.
        """
        backend, step = self.problem.backend, self.root @ self.gradient()
        length, size = (backend.xp.max(abs(x), axis=1, keepdims=True) for x in (step, self.params))
        is_rounding = length <= _ROUNDING_ULPS * (SINGLE + error) * size
        return backend.where(is_rounding | whole, step, 0.0)

    def gram(self) -> Array:
        """(B, p, p), of the weighted rows in the basis."""

        def step(block: Block) -> Sums:
            return (self.problem.backend.gram(block.weighted(self.basis(block))),)

        return sweep(self.problem, step, scratch=2 * self.problem.columns)[0]

    def mending(self) -> Array:
        """(B, p, p): the U for which these rows are orthonormal in the basis root·U, as they are
        only to float32's precision if the fit took float32 products."""
        backend, gram = self.problem.backend, self.gram()
        unused = backend.cast(self.unused.mT, gram.dtype)
        return backend.inverse_cholesky(backend.plus_diagonal(gram, unused))

    @property
    def unused(self) -> Array:
        """(B, 1, p): the basis has a column of zeros for each direction that the fit lacks."""
        return self.problem.backend.xp.all(self.root == 0, axis=1, keepdims=True)

    def close_gaps(self, values: Array) -> Array:
        """Move the rows that are present to the front, in order."""
        backend, weights = self.problem.backend, Block(self.problem).weights
        if weights is None:
            return values
        absent = backend.cast(weights[..., 0] == 0, backend.xp.int8)
        order = backend.xp.argsort(absent, axis=1, stable=True)
        return take_rows(
            backend, values, spread(backend, order, max(order.shape[0], values.shape[0]))
        )


def residuals(data: Data, state: State) -> Array:
    """(..., m, k), in working precision. Those of absent rows mean nothing, but are finite."""

    def measure(backend: Backend, *given: Array) -> tuple[Array]:
        rows = Rows.of(backend, *given)
        (found,) = per_row(rows.problem, lambda block: (rows.residuals(block, block.matrix()),))
        return (rows.layout.restore_members(found),)

    return evaluate(measure, *arrays(data, state))[0]


def basis_gram(data: Data, state: State) -> Array:
    """(..., p, p): the weighted Gram matrix of these rows in the fit's orthonormal basis."""

    def measure(backend: Backend, *given: Array) -> tuple[Array]:
        rows = Rows.of(backend, *given)
        return (rows.layout.restore_members(rows.gram()),)

    return evaluate(measure, *arrays(data, state))[0]
