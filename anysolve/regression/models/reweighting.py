"""What the reweighted models share: their data, and one loop."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...arguments.values import first_where, in_member
from ...backends import Array
from ...errors import ConvergenceError
from ...solvers import Policy
from .. import rows, sandwich
from ..collinearity import warn_if_collinear
from ..constants import with_constant
from ..data import Data, read
from ..result import Fit
from ..settings import check_intercept
from ..solving import FOR_COEFFICIENTS, FOR_INFERENCE, before_sandwich, observations, solve
from ..state import Model, State
from . import single_steps
from .missing import with_missing

MOST_ITERATIONS = 2000
#: Reweighting that has not settled by now is probably in a cycle.
_FULL_STEPS = 50
#: Residuals have settled once they move by this part of their scale, far under a standard error:
#: for a float64 result, a float32 one, and on a device that has only float32.
_SETTLED_DOUBLE, _SETTLED_SINGLE, _SETTLED_WITHOUT_DOUBLE = 1e-8, 1e-6, 1e-4
#: The rounding in a computed residual, in eps of the targets: the solve's, and a dot product's.
_RESIDUAL_ROUNDING = 16
#: The normal equations and one refinement step, with NaN where that is not enough.
_FIXED_WORK = Policy(steps=1)
#: A step from a float32 Gram matrix may err by this share of itself, and of the scale that it
#: leads to. More could change the next weights, and with them the minimum that is reached.
_SINGLE_STEP_ERROR = 0.01
#: Such steps never repeat a solution exactly, so after this many their rounding may be the cause.
_MOST_SINGLE_STEPS = 200

#: From the residuals: the weights, and a scale.
type Weigh = Callable[[Array], tuple[Array, Array]]


class Reweighted:
    """A regression whose weights are found from its residuals. It carries no gradients.

    With an intercept it works on y less its median, so that no tolerance depends on an offset.
    """

    def __init__(
        self, kind: str, X: Any, y: Any, weights: Any, intercept: bool, missing: str = "raise"
    ) -> None:
        data = read(X, y, weights).require_real(f"A {kind} fit").detached()
        self.model: Model = data.model(
            intercept=check_intercept(intercept), kind=kind, stacked=not data.vector
        )
        data, self.model.missing = with_missing(data, missing), missing
        self.data: Data = data.stacked() if self.model.stacked else data
        self.backend, self.xp = data.backend, data.backend.xp
        self.dtype = self.backend.floating(double=True)
        #: Gram matrices are in float32, until a solve has shown that they cannot be.
        self.single = rows.may_be_single(self.data)
        weights = self.data.weights
        self.prior = None if weights is None else self.backend.cast(weights, self.dtype)
        with self.computing():
            y = self.backend.cast(self.data.y, self.dtype)
            self.offset = self.backend.zeros((1, 1), self.dtype)
            if intercept:  # a NaN stays in its own row, for the solve to name
                median = self.median(y)
                self.offset = self.xp.where(self.xp.isfinite(median), median, 0.0)
            self.data = replace(self.data, y=y - self.offset)

    @property
    def propagates(self) -> bool:
        return self.model.missing == "propagate"

    def computing(self) -> AbstractContextManager[Any]:
        shape = self.data.X.shape
        return self.backend.computing(math.prod(shape), min(shape[-2:]))

    def weighted(self, weights: Array) -> Data:
        """The data with these weights on top of the caller's, solved in double precision."""
        if self.prior is not None:
            weights = (
                self.prior
                if weights is None
                else self.xp.where(self.prior != 0, weights * self.prior, 0.0)
            )
        return replace(
            self.data, weights=weights, precision=self.data.precision._replace(double=True)
        )

    def fit(
        self,
        data: Data,
        counts: dict[str, Array] | None = None,
        *,
        intercept: bool,
        final: bool = False,
    ) -> State:
        """Of these rows, with any targets and weights."""
        options = {"intercept": intercept, "propagate": self.propagates}
        if self.single:
            narrow = replace(data, precision=self.data.precision)
            if state := single_steps.refined_fit(narrow, counts, **options):
                return state
            self.single = False
        policy = before_sandwich(FOR_INFERENCE, self.backend) if final else FOR_COEFFICIENTS
        return solve(data, counts, policy=policy, warn=final, **options)

    def solve(self, weights: Array = None, *, final: bool = False) -> State:
        """Only the `final` solve keeps a factor for statistics, counts the rows, and warns."""
        data, intercept = self.weighted(weights), self.model.intercept
        if not final:
            return self.fit(data, intercept=intercept)
        state = self.fit(data, observations(self.data), intercept=intercept, final=True)
        warn_if_collinear(state, self.model, data.X.shape[-2])
        return state if intercept else with_constant(state, data)

    def solve_with_sandwich(self, weights: Array) -> State:
        """The final solve, with the robust covariance that `model.cov_type` names."""
        state, model = self.solve(weights, final=True), self.model
        data = replace(self.weighted(weights), precision=self.data.precision)
        scores, _ = sandwich.sums(data, state, model)
        return sandwich.with_scores(state, model, scores)

    def residuals(self, state: State) -> Array:
        """Times the root of the caller's weights, so zero for absent rows."""
        found = rows.residuals(self.data, state)
        return found if self.prior is None else found * self.xp.sqrt(self.prior)

    def median(self, values: Array) -> Array:
        """Over the rows present."""
        backend, xp = self.backend, self.xp
        if self.prior is None:
            ordered, count = xp.sort(values, axis=-2, stable=False), values.shape[-2]
            return xp.mean(
                ordered[..., (count - 1) // 2 : count // 2 + 1, :], axis=-2, keepdims=True
            )
        ordered = xp.sort(xp.where(self.prior > 0, values, xp.inf), axis=-2, stable=False)
        count = xp.count_nonzero(xp.isfinite(ordered), axis=-2, keepdims=True)
        count = backend.cast(count, backend.index_dtype)
        middle = xp.abs(count - 1) // 2, count // 2
        low, high = (xp.take_along_axis(ordered, i, axis=-2) for i in middle)
        return (low + high) / 2

    def median_size(self, residuals: Array) -> Array:
        return self.median(self.xp.abs(residuals))

    def mean_size(self, residuals: Array) -> Array:
        """Over the rows present. The others must be zero."""
        return self.backend.sum(self.xp.abs(residuals)) / self.count

    @cached_property
    def count(self) -> Array:
        """Of the rows present."""
        return observations(self.data)["nobs"]

    @cached_property
    def target_size(self) -> Array:
        """The typical magnitude of the weighted targets, less their offset."""
        xp, y = self.xp, self.data.y
        if self.prior is not None:
            y = xp.where(self.prior > 0, y, 0.0) * xp.sqrt(self.prior)
        size = self.median_size(y)
        return xp.where(size > 0, size, self.mean_size(y))

    @property
    def rounding(self) -> Array:
        """The size of a residual that is only the rounding of its own computation."""
        return _RESIDUAL_ROUNDING * self.backend.eps(self.dtype) * self.target_size

    def iterate(self, start: State, weigh: Weigh) -> tuple[State, Array]:
        """Reweigh until the residuals settle."""
        if self.single and (found := self._by_single_steps(start, weigh)):
            return found
        self.single = False
        return self._by_solves(start, weigh)

    def _by_single_steps(self, state: State, weigh: Weigh) -> tuple[State, Array] | None:
        """None once a step cannot be vouched for."""
        previous, noise, slip = self.residuals(state), self.rounding, 0.0
        for iteration in range(_MOST_SINGLE_STEPS):
            weights, scale = weigh(previous)
            state, error = single_steps.refitted(self.weighted(weights), state)
            residuals, step = self._moved(state, previous)
            moving = step > _SETTLED_SINGLE * scale + noise
            accurate = (error <= _SINGLE_STEP_ERROR) & (slip <= _SINGLE_STEP_ERROR * scale)
            some_move, some_doubtful = self.backend.flags(moving, ~accurate)
            if some_doubtful or not some_move:
                return None if some_doubtful else (state, residuals)
            previous, slip = self._next(iteration, previous, residuals, moving), error * step
        return None

    def _by_solves(self, state: State, weigh: Weigh) -> tuple[State, Array]:
        backend = self.backend
        tolerance = _SETTLED_DOUBLE if self.data.precision.double else _SETTLED_SINGLE
        tolerance = tolerance if backend.has_float64 else _SETTLED_WITHOUT_DOUBLE
        previous, noise = self.residuals(state), self.rounding
        fixed_work = backend.accelerated  # so that an iteration waits for the device only once
        for iteration in range(MOST_ITERATIONS):
            weights, scale = weigh(previous)
            allowed = tolerance * scale + noise
            if fixed_work:
                state = solve(
                    self.weighted(weights), intercept=self.model.intercept, policy=_FIXED_WORK
                )
                residuals, step = self._moved(state, previous)
                moving, accurate = step > allowed, state.error * self.target_size <= allowed
                some_move, some_doubtful = backend.flags(moving, ~accurate)
                fixed_work = some_move and not some_doubtful
            if not fixed_work:  # a hard problem, or the last solve
                state = self.solve(weights)
                residuals, step = self._moved(state, previous)
                if not backend.flags(moving := step > allowed)[0]:
                    return state, residuals
            previous = self._next(iteration, previous, residuals, moving)
        place = first_where(backend, moving) or ()
        raise ConvergenceError(
            f"The {self.model.kind} fit{in_member(place[:-2])} did not settle in {MOST_ITERATIONS} "
            'iterations. Use fewer features or more rows; for a robust fit, try loss="huber".'
        )

    def _moved(self, state: State, previous: Array) -> tuple[Array, Array]:
        """The new residuals, and the root mean square of their change."""
        residuals = self.residuals(state)
        return residuals, self.xp.sqrt(self.backend.squares(residuals - previous) / self.count)

    def _next(self, iteration: int, previous: Array, residuals: Array, moving: Array) -> Array:
        """The residuals that give the next weights."""
        if iteration >= _FULL_STEPS:  # half steps have the same fixed point, and break a cycle
            residuals = (residuals + previous) / 2
        # A settled member repeats its last solve, and so ends as it would on its own.
        return self.xp.where(moving, residuals, previous) if moving.ndim > 2 else residuals

    def finish(self, state: State) -> Fit:
        """The fit, with the targets' offset put back."""
        params, level = state.params, state.level
        if self.model.intercept:
            params = self.xp.concat([params[..., :1, :] + self.offset, params[..., 1:, :]], axis=-2)
            level = level + self.offset
        params = self.backend.cast(params, self.data.precision.dtype(self.backend))
        return Fit(replace(state, params=params, level=level), self.model)
