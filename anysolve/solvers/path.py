"""Members that differ only in their ridge share one decomposition.

The ladder factors the least ridge, and `pencil.py` derives the others' factors from that one. The
members then become columns of a single problem with a penalty for each column, so that refinement
and its error estimate serve them all in one pass over A. Whichever members the shared
decomposition cannot vouch for climb the ladder as usual.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends import Array, Backend
from . import coordinates, refine, sums, tolerances, triage
from .answer import Answer, Geometry, Solver
from .batching import merge, spread, subset
from .cholesky import contracts
from .factor import Factor
from .groups import Blank, Groups
from .host import failures
from .pencil import Damped, Pencil, as_columns, as_members, multiples_of
from .precision import Policy
from .problem import Columns, Problem, RightHandSide
from .screening import in_range
from .single import in_single_range
from .tall import Tall, start_from
from .wide import Dual

#: An eigendecomposition costs about as much as this many members on the ladder.
_FEWEST_RIDGES = 4
#: Under this many entries of A times ridges, the ladder's one batched call is the cheaper.
_LEAST_WORK = 1 << 16
#: Each attempt reads A again. A second or third serves the ridges that were too far from the first.
_ATTEMPTS = 3
#: Penalties that are one set of weights times a ridge differ in their ratios by this many eps.
_PROPORTIONAL = 4
#: The columns solved at once, on a CPU and on an accelerator: enough for a good matrix product.
_COLUMNS = 256, 2048


class _Repeated:
    """(1, m, k) targets side by side `times` over, copied only a block of rows at a time."""

    def __init__(self, backend: Backend, data: Array, times: int) -> None:
        self.backend, self.data, self.times = backend, data, times
        self.shape, self.dtype = (1, data.shape[1], data.shape[2] * times), data.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        return _repeat(self.backend, self.data[index], self.times)


def _repeat(backend: Backend, x: Array, times: int) -> Array:
    """(L, p, k), or (1, p, k) for all L members, as (1, p, L·k)."""
    return None if x is None else as_columns(backend, spread(backend, x, times))


def _side_by_side(backend: Backend, targets: Columns | None, times: int) -> Columns | None:
    """The targets of `times` members, as those of one."""
    if targets is None:
        return None
    data, members, scale, shift, _ = targets
    if data.shape[0] == 1:
        data = _Repeated(backend, data, times)
    else:
        data = as_columns(backend, data if members is None else backend.take(data, members))
    return Columns(data, None, _repeat(backend, scale, times), _repeat(backend, shift, times))


def _with_ridges(form: Any, least: float, ridges: Array) -> Any:
    """The solver for the ridge `least`, with the penalties of these ridges in its problems."""

    def scaled(problem: Problem) -> Problem:
        return problem._replace(batch=ridges.shape[0], penalty=problem.penalty / least * ridges)

    factor = form.factor._replace(problem=scaled(form.factor.problem))
    if isinstance(form, Tall):
        return Tall(factor)
    return form._replace(problem=scaled(form.problem), transposed=factor.problem, factor=factor)


class Path(NamedTuple):
    """A `Solver` for members with the same rows and weights."""

    #: The `Tall` or `Dual` of the least ridge.
    base: Any
    least: float
    #: (L, 1, 1): the distinct ridges, and for each the condition number and the factor.
    ridges: Array
    conds: Array
    factors: Factor
    #: (B,): each member's place among those.
    places: Array

    @property
    def rank(self) -> Array:
        return self.base.rank

    @property
    def cond(self) -> Array:
        return self.factors.problem.backend.take(self.conds, self.places)

    @property
    def method(self) -> str:
        return str(self.base.method)

    @property
    def deficient(self) -> bool:
        return False

    def solve(self, targets: Columns | None, linear: Array, policy: Policy) -> Answer:
        backend, count = self.factors.problem.backend, self.places.shape[0]
        k = linear.shape[2] if targets is None else targets.width
        projected = None
        if isinstance(self.base, Tall) and linear is None and targets and targets.batch == 1:
            projected = self._project(targets, policy)

        def answer(index: Array) -> Answer:
            solver, times = self._for_columns(backend.take(self.places, index), k), index.shape[0]
            if projected is not None:
                return _finish(solver, projected, times, policy)
            b, c = subset(backend, (targets, linear), index)
            columns = _side_by_side(backend, b, times), _repeat(backend, c, times)
            return solver.solve(*columns, policy)

        pieces = min(-(-count * k // _COLUMNS[backend.accelerated]), count)
        numbers = backend.arange(count)
        runs = [numbers[count * i // pieces : count * (i + 1) // pieces] for i in range(pieces)]
        if pieces == 1:  # the threads are better spent on the rows
            parts = [answer(numbers)]
        else:
            shared = backend.share(lambda some: [answer(index) for index in some], runs)
            parts = [part for run in shared for part in run]

        def joined(field: Sequence[Array]) -> Array:
            if field[0] is None:
                return None
            return as_members(backend, backend.xp.concat(list(field), axis=2), count)

        return Answer(*map(joined, zip(*parts, strict=True)))

    def _project(self, targets: Columns, policy: Policy) -> RightHandSide:
        """AᴴWb, once for all the ridges."""
        problem, dtype = self.base.factor.problem, refine.residual_dtype(self.factors, policy)

        def projected(targets: Columns | None) -> RightHandSide:
            return sums.project(problem, coordinates.right_hand_side(problem, targets), dtype)

        return in_range(problem, targets, policy, dtype, projected)

    def _for_columns(self, places: Array, k: int) -> Any:
        """A solver of one member, with k columns for each of these ridges."""
        factors, backend = self.factors, self.factors.problem.backend

        def columns(x: Array) -> Array:
            chosen = backend.take(spread(backend, x, self.ridges.shape[0]), places)
            return as_columns(backend, backend.xp.broadcast_to(chosen, (*chosen.shape[:2], k)))

        solver = _with_ridges(self.base, self.least, columns(self.ridges))
        varying = "lengths", "inverse_norm", "sensitivity", "data_share", "gram_error"
        factor = factors._replace(
            problem=solver.factor.problem,
            inverse=Damped(factors.inverse.basis, columns(factors.inverse.damping)),
            **{name: columns(getattr(factors, name)) for name in varying},
        )
        return solver._replace(factor=factor)

    def geometry(self) -> Geometry:
        """With an inverse factor of no columns: a ridge fit has no use for one."""
        problem = self.base.problem if isinstance(self.base, Dual) else self.base.factor.problem
        nothing = problem.backend.zeros((1, problem.columns, 0), problem.dtype)
        return Geometry(nothing, coordinates.caller_offsets(problem))

    def pseudo_inverse(self) -> Array:
        raise TypeError("A problem with a ridge has no pseudo-inverse.")


def _finish(solver: Tall, shared: RightHandSide, times: int, policy: Policy) -> Answer:
    """Solve for projected targets that are the same for `times` ridges."""
    backend = solver.factor.problem.backend
    rhs = RightHandSide(
        _side_by_side(backend, shared.targets, times),
        scale=_repeat(backend, shared.scale, times),
        moments=_repeat(backend, shared.moments, times),
        squares=_repeat(backend, shared.squares, times),
    )
    return solver.finish(rhs, refine.first(start_from(solver.factor, rhs), policy), policy)


class _Paths(Groups):
    """Paths, and last the members that climbed the ladder."""

    __slots__ = ()

    def geometry(self) -> Geometry:
        parts = [solver.geometry() for solver in self.solvers]
        if parts[-1].unexplained is None:
            bare = [Geometry(part.inverse[:, :, :0], part.shift) for part in parts]
            return merge(self.backend, self.indices, bare)
        # Dependent columns will be named, which takes a geometry of full size.
        nothing = self.backend.zeros((1, *parts[-1].inverse.shape[1:]), parts[-1].inverse.dtype)
        full = [part._replace(inverse=nothing) for part in parts[:-1]]
        return self.merged_geometry([*full, parts[-1]])


def factor(problem: Problem, policy: Policy) -> Solver | None:
    """For ridges: a solver in which members share decompositions, or None if that does not pay."""
    ridges = problem.batch // max(problem.matrix.data.shape[0], 1)
    plain = policy.method == "auto" and policy.rcond is None and policy.steps is None
    if (
        ridges < _FEWEST_RIDGES
        or ridges * problem.rows * problem.matrix.width < _LEAST_WORK
        or not plain
        or policy.precise  # scaling the base's penalty rounds it
    ):
        return None
    backend = problem.backend
    # On a CPU, refining so many columns would cost more than a float32 Gram matrix saves.
    own = policy._replace(accurate_factor=False, single_products=not backend.fast_float64)
    found = [path for members in _families(problem) for path in _paths(problem, members, own)]
    if not found:
        return None
    groups, solvers = [list[Any](each) for each in zip(*found, strict=True)]
    rest = np.setdiff1d(np.arange(problem.batch), np.concatenate(groups))
    if rest.size:
        groups.append(rest)
        solvers.append(triage.solve(_members(problem, rest), None, policy).solver)
    if len(solvers) == 1:
        return solvers[0]
    return _Paths(backend, [backend.asarray(g, backend.index_dtype) for g in groups], solvers)


def _members(problem: Problem, members: np.ndarray) -> Problem:
    backend = problem.backend
    return problem.subset(backend, backend.asarray(members, backend.index_dtype))


def _families(problem: Problem) -> Iterator[np.ndarray]:
    """The members of each matrix that have a positive ridge, if nothing else sets them apart."""
    backend, matrix = problem.backend, problem.matrix
    ridges = backend.to_numpy(problem.ridge)[:, 0, 0]
    usable = np.broadcast_to((ridges > 0) & np.isfinite(ridges), problem.batch)
    owners = np.zeros(problem.batch) if matrix.members is None else backend.to_numpy(matrix.members)
    _, leaders, places = np.unique(owners, return_index=True, return_inverse=True)
    parts = [matrix.shift, matrix.scale, problem.column_rounding]
    others = problem.weights, problem.constant  # a constant with `members` has the matrix's
    parts += [part.data for part in others if part is not None and part.members is None]
    leader = backend.asarray(leaders[places], backend.index_dtype)
    differ = [x != backend.take(x, leader) for x in parts if x is not None and x.shape[0] > 1]
    if not (differ and any(backend.flags(*differ))):
        yield from (np.flatnonzero(usable & (places == i)) for i in range(len(leaders)))


def _paths(
    problem: Problem, members: np.ndarray, policy: Policy
) -> Iterator[tuple[np.ndarray, Path]]:
    """The members of each path that can be vouched for, and its solver."""
    backend = problem.backend
    for _ in range(_ATTEMPTS):
        if members.size < _FEWEST_RIDGES:
            return
        family = _members(problem, members)
        ridges = np.broadcast_to(backend.to_numpy(family.ridge)[:, 0, 0], members.shape)
        least = _members(family, np.argmin(ridges, keepdims=True))
        base = triage.solve(least, None, policy).solver
        if isinstance(base, Blank):  # the rows hold a bad value
            return
        served = np.zeros(members.shape, bool)
        if isinstance(base, Tall | Dual) and not base.deficient:
            sound, choose = _derive(base, ridges)
            served = sound & _proportional(family, least)
            if served.any():
                yield members[served], choose(served)
        members = members[~served & (ridges > ridges.min())]


def _derive(
    base: Tall | Dual, ridges: np.ndarray
) -> tuple[np.ndarray, Callable[[np.ndarray], Path]]:
    """Which ridges refinement would serve, and what makes a path of any of them."""
    problem = base.factor.problem
    backend, (distinct, places) = problem.backend, np.unique(ridges, return_inverse=True)
    least, values = float(distinct[0]), backend.asarray(distinct[:, None, None], problem.real_dtype)
    pencil = Pencil.of(backend, base.factor.inverse, problem.penalty)
    form = _with_ridges(base, least, values)
    form = form.with_factor(multiples_of(base.factor, pencil, form.factor.problem, values / least))
    tests = [contracts(form.factor, tolerances.PRECONDITIONS)]
    if base.factor.dtype != problem.dtype:
        tests += in_single_range(form.factor, RightHandSide())
    failed = failures(backend, tests)

    def choose(members: np.ndarray) -> Path:
        own = backend.asarray(places[members], backend.index_dtype)
        return Path(
            base, least, values, spread(backend, form.cond, len(distinct)), form.factor, own
        )

    return ~backend.to_numpy(failed)[places, 0, 0], choose


def _proportional(family: Problem, least: Problem) -> np.ndarray:
    """Which members' penalties are multiples of those of `least`."""
    if not family.uneven_ridge:
        return np.ones(1, bool)
    backend, expected = family.backend, least.penalty / least.ridge
    close = abs(family.penalty / family.ridge - expected) <= _PROPORTIONAL * family.eps * expected
    return backend.to_numpy(backend.xp.all(close, axis=(1, 2)))
