"""Solve members that are sets of one table's rows: from their moments, or from the rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ... import solvers
from ...backends import Array, Backend, DType
from ...linalg.operation import with_column_rounding
from ...solvers import Columns, Moments, Policy, Problem
from .. import sandwich
from ..constants import with_constant
from ..data import Data
from ..settings import Settings
from ..solving import before_sandwich, observations, solve
from ..state import Model, State
from .assembly import Assembly


class Ranges(NamedTuple):
    """Each member has `rows[start:stop]`, where `rows` of None stands for all, in order."""

    start: np.ndarray
    stop: np.ndarray
    rows: np.ndarray | None


def _numbered_within(clusters: np.ndarray) -> np.ndarray:
    """Each member's own clusters, as numbers from 0."""
    order, numbers = np.argsort(clusters, axis=1), np.empty(clusters.shape, np.intp)
    ranked = np.take_along_axis(clusters, order, axis=1)
    changes = np.diff(ranked, axis=1, prepend=ranked[:, :1]) != 0
    np.put_along_axis(numbers, order, np.cumsum(changes, axis=1), axis=1)
    return numbers


def _with_square_factor(backend: Backend, state: State) -> State:
    """A wide member in the shapes of a tall one. What is added lies past its rank."""
    n, p = state.root.shape[-2:]

    def padded(x: Array) -> Array:
        if x is None or p == n:
            return x
        return backend.xp.concat(
            [x, backend.zeros((x.shape[0], n - p, x.shape[2]), x.dtype)], axis=1
        )

    aliases, pivots = padded(state.aliases), padded(state.pivots)
    return replace(state, root=padded(state.root.mT).mT, aliases=aliases, pivots=pivots)


@dataclass
class Table:
    """Data without batch axes, whose rows are finite unless their weight is zero."""

    data: Data
    settings: Settings
    model: Model
    penalty: Array
    #: For each clustering, the number of each row's cluster.
    clusters: Sequence[np.ndarray] = ()

    @property
    def backend(self) -> Backend:
        return self.data.backend

    @cached_property
    def present(self) -> np.ndarray | None:
        """The rows that have a weight; None for all."""
        weights = self.data.weights
        return None if weights is None else self.backend.to_numpy(weights != 0)[:, 0]

    @cached_property
    def problem(self) -> Problem:
        """Of all the rows."""
        data, intercept = self.data, self.model.intercept
        weights, ridge = (None if x is None else x[None, ...] for x in (data.weights, self.penalty))
        problem = Problem.of(
            *(self.backend, 1, Columns(data.X[None, ...]), weights, ridge),
            complex_=data.precision.complex_,
            intercept=intercept,
        )
        return with_column_rounding(problem, data.column_rounding)

    @property
    def targets(self) -> Columns:
        return Columns(self.data.y[None, ...])

    @cached_property
    def policy(self) -> Policy:
        rounding = self.backend.eps(self.data.precision.dtype(self.backend))
        policy = self.settings.policy()
        return policy._replace(accurate_factor=self.penalty is None, rounding=rounding)

    @property
    def tries_moments(self) -> bool:
        """In single precision, or where every digit is wanted, they would never be accepted."""
        automatic = self.settings.method == "auto" and not self.settings.precise
        return automatic and self.backend.has_float64 and not self.data.precision.complex_

    def blank(self) -> State:
        """A member that is not fitted."""
        backend, precision, problem = self.backend, self.data.precision, self.problem
        n, k = problem.columns, self.targets.width

        def unknown(rows: int, columns: int, dtype: DType = problem.dtype) -> Array:
            return backend.full((rows, columns), math.nan, dtype)

        state = State(
            *(unknown(n, k, precision.dtype(backend)), unknown(1, k)),
            *(backend.zeros((1, n), problem.dtype), unknown(n, n), None, None),
            backend.zeros((1, 1), backend.index_dtype),
            *(unknown(1, k, problem.real_dtype), unknown(1, k, problem.real_dtype), None),
            cond=unknown(1, 1, precision.real_dtype(backend)),
            error=unknown(1, k, precision.real_dtype(backend)),
            method="cholesky",
        )
        if (cov_type := self.model.cov_type) != "classical":
            state.meat, state.effects = unknown(k * n, n), unknown(n, k + 1)
            state.blind = backend.zeros((n, n), problem.dtype)
            state.clusters = unknown(1, 1) if cov_type == "cluster" else None
        return state

    def from_moments(
        self, pieces: Iterable[tuple[np.ndarray, Moments]], pending: np.ndarray, fits: Assembly
    ) -> None:
        """Solve some members at a time. Those that are accepted are no longer `pending`."""
        backend, problem = self.backend, self.problem
        dtype = self.data.precision.dtype(backend)
        rank = backend.full((1, 1), problem.columns, backend.index_dtype)
        for members, moments in pieces:
            answer, geometry, cond, accepted = solvers.solve_moments(problem, moments, self.policy)
            state = State(
                *(backend.cast(answer.x, dtype), answer.level, geometry.shift, geometry.inverse),
                *(None, None, rank, answer.rss, answer.null_rss, None),
                cond=backend.cast(cond, dtype),
                error=backend.cast(answer.error + self.policy.rounding / 4, dtype),
                method="cholesky",
            )
            fits.put(members, state)
            pending[members] = ~backend.to_numpy(accepted)

    def taken(self, rows: np.ndarray) -> Data:
        """These rows, in the shape of their index."""
        backend, xp = self.backend, self.backend.xp
        index = backend.asarray(rows.ravel(), backend.index_dtype)
        X, y, weights, gaps = (
            None if x is None else xp.reshape(xp.take(x, index, axis=0), (*rows.shape, x.shape[1]))
            for x in (*self._packed, self.data.incomplete)
        )
        return replace(self.data, X=X, y=y, weights=weights, incomplete=gaps)

    @cached_property
    def _packed(self) -> list[Array]:
        """Row by row in memory, as NumPy's `take` would otherwise copy them every time."""
        xp, arrays = self.backend.xp, (self.data.X, self.data.y, self.data.weights)
        return [None if x is None else xp.reshape(xp.reshape(x, (-1,)), x.shape) for x in arrays]

    def from_rows(self, ranges: Ranges, members: np.ndarray, fits: Assembly) -> None:
        """`fit`'s own solve. Members of a similar size make a batch, padded with rows of no weight.

        A wide member stays wide, and is never padded.
        """
        backend, n = self.backend, self.problem.columns
        start, sizes = ranges.start[members], (ranges.stop - ranges.start)[members]
        most = solvers.BATCH_ELEMENTS[backend.accelerated] // (n + self.targets.width)
        heights = np.minimum(sizes, n)
        kinds = (np.flatnonzero(heights == height) for height in np.unique(heights))
        for own in (x[batch] for x in kinds for batch in solvers.similar_sizes(sizes[x], most)):
            steps, last = np.arange(sizes[own].max()), sizes[own, None] - 1
            rows = start[own, None] + np.minimum(steps, last)
            rows = rows if ranges.rows is None else ranges.rows[rows]
            data = self.taken(rows)
            if last.min() < last.max() or self.clusters:  # clusters are counted by their weight
                data = data.without(backend.asarray((steps > last)[..., None]))
            fits.put(members[own], self._solve_batch(data, rows))

    def _solve_batch(self, data: Data, rows: np.ndarray) -> State:
        backend, model, policy = self.backend, self.model, self.policy
        policy = policy if model.cov_type == "classical" else before_sandwich(policy, backend)
        state = solve(
            data, intercept=model.intercept, ridge=self.penalty, policy=policy, warn=False
        )
        state = state if model.intercept else with_constant(state, data)
        state = _with_square_factor(backend, state)
        if model.cov_type != "classical":
            state.nobs = observations(data, self.settings.weight_kind)["nobs"]
            numbers = [_numbered_within(each[rows]) for each in self.clusters]
            groupings = [
                (backend.asarray(x, backend.index_dtype), int(x.max()) + 1) for x in numbers
            ]
            scores = sandwich.sums(data, state, model, groupings, report=lambda *_: None)
            state = sandwich.with_scores(state, model, *scores)
        return replace(state, nobs=None, ridge=None)
