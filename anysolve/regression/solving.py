"""From a regression's data to its state, through the solvers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import solvers
from ..arguments.arrays import Precision
from ..arguments.evaluation import evaluate
from ..arguments.layout import Layout, batch_shape
from ..backends import Array, Backend, backend_of
from ..linalg.factored import Factored
from ..linalg.operation import LeastSquares, with_column_rounding
from ..linalg.outputs import Outputs, Reporting, restore, review
from ..solvers import Columns, Policy, Problem
from .data import Data
from .state import State

#: For a fit whose statistics will be read, and for one that is only a step towards another.
FOR_INFERENCE, FOR_COEFFICIENTS = Policy(accurate_factor=True), Policy()


def before_sandwich(policy: Policy, backend: Backend) -> Policy:
    """A float32 factor would hide a leverage of 1. Only slow float64 makes it worth mending."""
    return policy._replace(single_products=False) if backend.fast_float64 else policy


def observations(data: Data, weight_kind: str = "precision") -> dict[str, Array]:
    """The fields of the state that count the rows."""
    backend, xp = data.backend, data.backend.xp
    real = backend.floating(double=True)

    if data.weights is None:
        return {"nobs": backend.full((1, 1), data.X.shape[-2], real)}
    fields = (
        {}
        if data.incomplete is None
        else {"dropped": backend.sum(backend.cast(data.incomplete, real))}
    )
    weights = backend.cast(backend.detach(data.weights), real)
    if weight_kind == "frequency":
        return fields | {"nobs": backend.sum(weights)}
    absent = backend.cast(weights == 0, real)
    logs = backend.sum(xp.log(weights + absent))
    return fields | {"nobs": weights.shape[-2] - backend.sum(absent), "log_weights": logs}


def state_of(
    backend: Backend, out: Outputs, method: str, ridge: Array, counts: dict[str, Array]
) -> State:
    if ridge is not None:  # a copy, since the caller may go on to change theirs
        ridge = backend.xp.astype(backend.detach(ridge), out.rss.dtype, copy=True)
    return State(
        *(out.x, out.level, out.shift, out.inverse, out.aliases, out.pivots, out.rank),
        *(out.rss, out.null_rss),
        **{"nobs": None} | counts,
        ridge=ridge,
        cond=out.cond,
        error=out.error,
        method=method,
        unexplained=out.unexplained,
    )


def _without_repeats(shift: Array, rows: tuple[int, ...]) -> Array:
    """The shift once for all ridges, so that `predict` does not shift X for each."""
    sizes = (1,) * (shift.ndim - 2 - len(rows)) + rows
    own = (slice(0, min(size, kept)) for size, kept in zip(sizes, shift.shape, strict=False))
    return shift[(*own, ...)]


def solve(
    data: Data,
    counts: dict[str, Array] | None = None,
    *,
    intercept: bool,
    ridge: Array = None,
    policy: Policy = FOR_COEFFICIENTS,
    propagate: bool = False,
    warn: bool = True,
) -> State:
    """`counts` are further fields of the state. `warn` is of too few digits."""
    reporting = Reporting(data.labels(), propagate, warn, detailed=True)
    factored = Factored(policy, reporting, intercept, data.column_rounding)
    operation = LeastSquares(factored, data.precision, policy.precise)
    out = operation(data.X, data.y, None, data.weights, ridge)
    if ridge is not None and ridge.ndim > 2:
        out = out._replace(shift=_without_repeats(out.shift, batch_shape(data.X, data.weights)))
    return state_of(data.backend, out, factored.method, ridge, counts or {})


class Prepared(NamedTuple):
    """What was done to rows before they came to be solved."""

    #: With an intercept, (..., 1, n - 1) and (..., 1, k): the shifts of X and y.
    shift: Array = None
    level: Array = None
    #: If the rows were shifted and then whitened: what became of the ones, and the relative error.
    constant: Array = None
    backward_error: float = 0.0


#: Makes the layout of some members, their problem without its ridge, and their targets.
type Builder = Callable[..., tuple[Layout, Problem, Columns]]


def solve_built(
    build: Builder,
    arrays: Sequence[Array],
    precision: Precision,
    counts: dict[str, Array] | None,
    ridge: Array,
    policy: Policy,
    *,
    warn: bool = True,
) -> State:
    """`solve` for the finite problem `build(backend, ridge, *arrays)`. It carries no gradients."""
    methods = []

    def run(backend: Backend, *given: Array) -> Sequence[Array]:
        layout, problem, targets = build(backend, given[-1], *given[:-1])
        dtype = precision.dtype(backend)
        problem = problem.with_ridge(layout.members(given[-1]))
        solved = solvers.solve(
            problem, targets, policy._replace(rounding=backend.eps(dtype)), dtype
        )
        review(backend, solved, Reporting(warn=warn))
        methods.append(solved.solver.method)
        return restore(layout, solved, targets.width, precision, dtype, detailed=True)

    out = Outputs(*evaluate(run, *arrays, ridge))
    return state_of(backend_of(arrays[0]), out, methods[0], ridge, counts or {})


def solve_prepared(
    data: Data,
    prepared: Prepared,
    counts: dict[str, Array] | None = None,
    *,
    ridge: Array = None,
    policy: Policy = FOR_COEFFICIENTS,
    warn: bool = True,
) -> State:
    """`solve` for finite rows that come with their own shift. It carries no gradients."""

    def build(backend: Backend, ridge: Array, *given: Array) -> tuple[Layout, Problem, Columns]:
        layout = Layout(backend, batch_shape(ridge, *given), ())
        X, y, weights, shift, level, constant = map(layout.members, given)
        matrix = Columns(X, shift=shift)
        problem = Problem.of(backend, layout.count, matrix, weights, intercept=shift is not None)
        problem = with_column_rounding(problem, data.column_rounding)._replace(
            constant=None if constant is None else Columns(constant),
            backward_error=prepared.backward_error,
        )
        return layout, problem, Columns(y, shift=level)

    arrays = data.X, data.y, data.weights, *prepared[:3]
    return solve_built(build, arrays, data.precision, counts, ridge, policy, warn=warn)
