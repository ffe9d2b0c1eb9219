"""From a regression's data to its state, through the solvers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..backends import Array
from ..solvers.design import Columns, Design
from ..solvers.layout import Layout
from ..solvers.protocol import Options
from ..solvers.solver import Factored, LeastSquares
from .collinearity import warn_if_collinear
from .data import Data
from .state import State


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


def solve(
    data: Data,
    counts: dict[str, Array],
    *,
    intercept: bool,
    ridge: Array = None,
    options: Options | None = None,
    precise: bool = False,
    rows: float | None = None,
    prepare: Callable[[Design, Layout], Design] | None = None,
) -> State:
    """`counts` are further fields of the state. `rows` is the number that the data stands for.

    Collinear columns draw a warning only if there are enough rows, so never with `rows=0`.
    """
    options = options or Options(statistics=ridge is None)
    options.regression = True
    if options.statistics and ridge is None:  # a float32 Gram matrix would too often be wasted
        options.single = False
    factored = Factored(options, data.labels(), intercept, prepare=prepare, single=data.single)
    if rows != 0:
        rows = data.X.shape[-2] if rows is None else rows
        factored.review = partial(
            warn_if_collinear, columns=data.columns, intercept=intercept, rows=rows
        )
    out = LeastSquares(factored, data.precision, precise)(data.X, data.y, None, data.weights, ridge)
    if ridge is not None:
        ridge = data.backend.xp.asarray(data.backend.detach(ridge), copy=True)
        ridge = data.backend.cast(ridge, out.rss.dtype)
    geometry = out.shift, out.root, out.aliases, out.pivots
    return State(out.x, out.level, *geometry, out.rank, out.rss, out.total, ridge=ridge, **counts)


def solve_mixed(
    data: Data,
    counts: dict[str, Array],
    *,
    shift: Array,
    level: Array,
    rounding: float,
    rows: float,
    ridge: Array = None,
    plain: Array = None,
) -> State:
    """Solve rows that were shifted and then mixed: whitened, or reduced to a triangle.

    With an intercept, `shift` and `level` are what was taken from X and y, and X's first column
    is what became of the ones; otherwise they are None. `plain` is X mixed without its weights.
    """
    backend, xp, intercept = data.backend, data.backend.xp, shift is not None
    first, result = int(intercept), data.precision.dtype(backend)

    def padded(x: Array) -> Array:  # rows of zeros keep the problem tall
        missing = max(data.X.shape[-1] - x.shape[-2], 0)
        return xp.concat(
            [x, backend.zeros((*x.shape[:-2], missing, x.shape[-1]), x.dtype)], axis=-2
        )

    X = padded(data.X)

    def prepare(design: Design, layout: Layout) -> Design:
        def members(x: Array) -> Array:
            return layout.members(x if design.backend is backend else backend.to_numpy(x))

        def with_rows(rows: Array) -> Design:
            matrix = Columns(
                members(rows[..., first:]), shift=members(shift) if intercept else None
            )
            constant = Columns(members(rows[..., :1])) if intercept else None
            return replace(design, matrix=matrix, constant=constant, rounding=rounding)

        unweighted = None if plain is None else replace(with_rows(padded(plain)), penalty=None)
        return replace(with_rows(X), plain=unweighted)

    double = data.precision._replace(double=True)
    mixed = replace(data, X=X[..., first:], y=padded(data.y), precision=double)
    state = solve(mixed, counts, intercept=intercept, ridge=ridge, rows=rows, prepare=prepare)
    params = state.params
    if intercept:
        params = xp.concat([params[..., :1, :] + level, params[..., 1:, :]], axis=-2)
        state = replace(state, level=state.level + level)
    return replace(state, params=backend.cast(params, result))
