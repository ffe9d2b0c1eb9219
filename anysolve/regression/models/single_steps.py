"""Weighted fits without a float64 Gram matrix, for a card on which that is slow.

Residuals and gradients stay in float64, so float32 only slows the approach to the same solution.
"""

from dataclasses import replace

from ...arguments.evaluation import evaluate
from ...backends import SINGLE, Array, Backend
from ...solvers import (
    DOUBTFUL,
    Block,
    SingleProducts,
    Sums,
    gram_error,
    row_error,
    single_rows,
    sweep,
)
from ..data import Data
from ..rows import Rows, arrays, in_single
from ..solving import FOR_INFERENCE, solve
from ..state import State


def _moved(data: Data, state: State, change: Array) -> State:
    """By a `change` of the shifted columns' coefficients."""
    params = data.backend.cast(state.params, change.dtype) + change
    if params.shape[-2] == data.X.shape[-1]:
        return replace(state, params=params)
    level, slopes = state.level + change[..., :1, :], params[..., 1:, :]
    intercept = level - state.shift[..., 1:] @ slopes
    return replace(state, params=data.backend.xp.concat([intercept, slopes], axis=-2), level=level)


def refined_fit(
    data: Data, counts: dict[str, Array] | None, *, intercept: bool, propagate: bool
) -> State | None:
    """A float32 fit after one step of refinement, which leaves its residuals far more accurate.

    None if the ladder needed float64, or the residuals are so small that the rest would show. And
    for dependent columns, where a step would leave the solution of least norm.
    """
    backend = data.backend
    state = solve(
        data, counts, intercept=intercept, policy=FOR_INFERENCE, propagate=propagate, warn=False
    )
    if state.aliases is not None:
        return None
    accurate = (state.rss > SINGLE * state.total) & (state.error <= DOUBTFUL)
    faults = ~in_single(backend, state.root), ~accurate, ~backend.xp.isfinite(state.params)
    if any(backend.flags(*faults)):
        return None

    def measure(backend: Backend, *given: Array) -> Sums:
        rows = Rows.of(backend, *given)
        return (rows.layout.restore_members(rows.root @ rows.gradient()),)

    return _moved(data, state, *evaluate(measure, *arrays(data, state)))


def refitted(data: Data, state: State) -> tuple[State, Array]:
    """The coefficients for the weights of `data`, by one step from those of `state`, whose other
    fields stay. And a bound on the error of the step, relative to the change in the residuals."""

    def measure(backend: Backend, *given: Array) -> Sums:
        rows, products = Rows.of(backend, *given), SingleProducts(backend)
        problem, single = rows.problem, backend.floating(double=False)

        def step(block: Block) -> Sums:
            basis, squares = single_rows(block, rows.root)
            return products.gram(basis), squares

        gram, squares = sweep(problem, step, scratch=problem.columns, dtype=single)
        inverse = backend.inverse_cholesky(gram)
        change = rows.root @ (inverse @ (inverse.mT @ rows.gradient()))
        error = gram_error(backend, gram, inverse, row_error(backend, rows.root, squares.mT))
        return tuple(rows.layout.restore_members(x) for x in (change, error))

    change, error = evaluate(measure, *arrays(data, state))
    return _moved(data, state, change), error
