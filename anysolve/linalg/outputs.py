"""From the solvers' answer to the caller's: refuse, warn, and restore the batch axes."""

import math
from typing import NamedTuple

from ..arguments.arrays import Precision
from ..arguments.layout import Layout
from ..arguments.values import Labels, refuse_unsolvable
from ..backends import Array, Backend, DType, Form, record
from ..errors import AccuracyWarning, warn
from ..solvers import DOUBTFUL, Answer, Geometry, Solved, inspect


@record
class Reporting(NamedTuple):
    """What a caller wants to be told."""

    labels: Labels = Labels()
    #: Give NaN for what a NaN or an infinity affects, where otherwise it is refused.
    propagate: bool = False
    #: Warn of a solution with fewer than two digits.
    warn: bool = True
    #: Also give the null residual sum, the level and the geometry, in working precision.
    detailed: bool = False
    #: False gives NaN even for a negative weight or ridge, where an error has nowhere to go.
    refuse: bool = True


class Outputs(NamedTuple):
    """The fields of `Answer` and of `Geometry`, each with the caller's batch axes and two more."""

    x: Array
    residual: Array
    rss: Array = None
    error: Array = None
    rank: Array = None
    cond: Array = None
    null_rss: Array = None
    level: Array = None
    inverse: Array = None
    shift: Array = None
    aliases: Array = None
    pivots: Array = None
    unexplained: Array = None


def review(backend: Backend, solved: Solved, reporting: Reporting, *given: Array) -> None:
    """Explain any NaN by the caller's A, b, weights and ridge, and warn of a doubtful answer."""
    if solved.settled:
        return
    weights, answer = given[2] if given else None, solved.answer
    # A ridge hides the lack of rows.
    heaviest = None
    if weights is not None and weights.ndim == 2:
        heaviest = backend.xp.max(backend.cast(weights, backend.floating(double=True)))
    figures = backend.batched(solved.solver.cond), answer.null_rss, answer.error, heaviest
    near, (cond, null_rss, error, heaviest) = inspect(backend, figures)
    spoilt = near.xp.isnan(cond)
    spoilt = spoilt if null_rss is None else spoilt | near.xp.isnan(null_rss)
    empty = spoilt if heaviest is None else spoilt | (heaviest == 0)
    any_spoilt, doubtful = near.flags(empty, ~spoilt & ~(error <= DOUBTFUL))
    if any_spoilt and given and reporting.refuse:
        refuse_unsolvable(backend, reporting.labels, *given, propagate=reporting.propagate)
    if doubtful and reporting.warn:
        warn_of_digits()


def warn_of_digits() -> None:
    warn(
        "Fewer than two digits of the solution can be trusted: the problem is nearly "
        "singular, or its solution is nearly zero. Remove or combine columns, or add a ridge.",
        AccuracyWarning,
    )


def restore_solution(layout: Layout, answer: Answer, k: int, dtype: DType) -> tuple[Array, Array]:
    """x and the residual, for k targets in each of the caller's members."""
    cast, residual = layout.backend.cast, answer.residual
    residual = None if residual is None else layout.restore_targets(cast(residual, dtype), k)
    return layout.restore_targets(cast(answer.x, dtype), k), residual


def restore(
    layout: Layout, solved: Solved, k: int, precision: Precision, dtype: DType, *, detailed: bool
) -> Outputs:
    """`dtype` is that of x, which may be wider than the result's `precision`."""
    backend, solver, answer = layout.backend, solved.solver, solved.answer
    real = precision.real_dtype(backend)
    error = backend.cast(answer.error + backend.eps(real) / 4, real)  # rounding x adds about u/2
    rss = answer.rss if detailed else backend.cast(answer.rss, real)
    cond = backend.cast(backend.batched(solver.cond), real)
    fields = [
        *restore_solution(layout, answer, k, dtype),
        layout.restore_targets(rss, k),
        layout.restore_targets(error, k),
        layout.restore_members(solver.rank),
        layout.restore_members(cond),
    ]
    if detailed:
        geometry: Geometry = solver.geometry()
        level = answer.level
        if level is None:
            level = backend.zeros((1, 1, answer.x.shape[2]), geometry.inverse.dtype)
        fields += [layout.restore_targets(x, k) for x in (answer.null_rss, level)]
        # A wide batch shares one inverse, of zeros, and copies would be as large as the matrices.
        fields += [layout.restore_members(geometry.inverse, copies=False)]
        fields += [layout.restore_members(x) for x in geometry[1:]]
    return Outputs(*fields)


def forms_of(
    layout: Layout,
    sizes: tuple[int, int, int],
    precision: Precision,
    dtype: DType,
    *,
    detailed: bool,
    penalised: bool,
) -> Outputs:
    """The forms of `restore`'s results once `completed`, for m rows, n columns and k targets."""
    backend, (m, n, k) = layout.backend, sizes
    real, index = precision.real_dtype(backend), backend.index_dtype
    working, sums = (backend.floating(double=True, complex_=z) for z in (precision.complex_, False))

    def of_targets(rows: int, dtype: DType) -> Form:
        return Form((*layout.full, rows, k), dtype)

    def of_members(rows: int, columns: int, dtype: DType) -> Form:
        return Form((*layout.own, rows, columns), dtype)

    residual, p = (of_targets(m, dtype), m) if m < n else (None, n)
    fields = [of_targets(n, dtype), residual, of_targets(1, sums if detailed else real)]
    fields += [of_targets(1, real), of_members(1, 1, index), of_members(1, 1, real)]
    if detailed:
        fields += [of_targets(1, sums), of_targets(1, working)]
        if penalised and m < n:
            fields += [Form((*(1 for _ in layout.own), n, p), working), of_members(1, n, working)]
        else:
            fields += [of_members(*shape, working) for shape in ((n, p), (1, n), (p, n))]
            fields += [of_members(p, 1, index)]
    return Outputs(*fields)


def completed(backend: Backend, out: Outputs, rows: int, *, penalised: bool) -> Outputs:
    """A graph's results have the same forms at any rank, so let each column stand for itself.

    A wide ridge fit has no inference, and would only be slowed by a geometry for each member.
    """
    out = out._replace(unexplained=None)  # it serves only a warning, which a graph does not give
    n, dtype = out.inverse.shape[-2], out.inverse.dtype
    with backend.computing():
        if penalised and rows < n:
            unknown = backend.full((n, rows), math.nan, dtype)
            return out._replace(inverse=unknown, aliases=None, pivots=None)
        if out.aliases is not None:
            return out
        p = min(rows, n)
        return out._replace(aliases=backend.eye(p, dtype, n), pivots=backend.arange(p)[:, None])
