"""Per-row results: residuals, leverage and influence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..arguments.evaluation import evaluate
from ..backends import Array, Backend, is_double
from ..errors import InferenceError
from ..solvers import Block, Sums, lengths, per_row, spread, sweep
from . import clusters, distributions, unit_leverage
from .constants import weighted_moments
from .data import Data
from .fitted import Fitted
from .frames.containers import index_of
from .kind import INFLUENCE
from .outcomes import Test
from .report.plots import Plotted, four_panels
from .rows import Rows, arrays
from .solving import solve

#: Sums of frequency weights that agree this closely count the same rows.
_COUNT_TOLERANCE = 1e-6
#: Leverages sum to the rank. Rounding misses it by far less than this, even in float32.
_TRACE_TOLERANCE = 0.01
#: Within this of 1, a leverage from a float32 factor may be 1, or give 1 - h under four digits.
_SINGLE_LEVERAGE_ERROR = 1e-2
#: Subtracting its mean leaves a constant column under this many eps of its sum of squares.
_CONSTANT_SPREAD = 1024


def _leverages(rows: Rows) -> Array:
    """Per unit of weight."""
    problem, backend = rows.problem, rows.problem.backend

    def step(block: Block) -> Sums:
        return (backend.squares(rows.basis(block), axis=-1),)

    return per_row(problem, step, scratch=problem.columns)[0]


def _mended_near_one(rows: Rows, leverages: Array) -> Array:
    """A factor from float32 products leaves a leverage of 1 in doubt."""
    problem, backend = rows.problem, rows.problem.backend
    if is_double(problem.rounding) or not backend.has_float64:
        return leverages
    gaps = abs(1 - Block(problem).times_weights(leverages))
    doubtful = (gaps < _SINGLE_LEVERAGE_ERROR) & (gaps > unit_leverage.tolerance(backend, gaps))
    if not backend.flags(doubtful)[0]:
        return leverages
    mended = _leverages(replace(rows, root=rows.root @ rows.mending()))
    # Other rows than the fit's own would change it by more.
    taken = doubtful & (abs(mended - leverages) < _SINGLE_LEVERAGE_ERROR * leverages)
    return backend.xp.where(taken, mended, leverages)


def _measure(backend: Backend, *given: Array) -> Sequence[Array]:
    """Each row's leverage per unit of weight, and each column's weighted sums."""
    rows = Rows.of(backend, *given)

    def moments(block: Block) -> Sums:
        return weighted_moments(block, block.matrix())

    problem = rows.problem
    found = _mended_near_one(rows, _leverages(rows)), *sweep(problem, moments)
    return [rows.layout.restore_members(spread(backend, x, problem.batch)) for x in found]


def _missed(backend: Backend, error: Array, *given: Array) -> Sequence[Array]:
    """What the rounding of float32 coefficients took from each fitted value."""
    rows = Rows.of(backend, *given)
    # Not every fit knows its error: one from a file of version 1 has NaN.
    error = 0.0 if error is None else rows.layout.members(backend.where(error < 1, error, 0.0))
    step = rows.correction(error=error)
    (missed,) = per_row(rows.problem, lambda block: (block.matrix() @ block.pick(step),))
    return (rows.layout.restore_members(missed),)


def _successive_squares(backend: Backend, residuals: Array, present: Array) -> Array:
    """The sum of squared differences between each present row and the next present one."""
    xp = backend.xp
    residuals, present = xp.broadcast_arrays(residuals, present)
    if backend.flags(~present)[0]:
        order = xp.argsort(backend.cast(~present, xp.int8), axis=-2, stable=True)
        residuals, present = (xp.take_along_axis(x, order, axis=-2) for x in (residuals, present))
    steps = residuals[..., 1:, :] - residuals[..., :-1, :]
    return backend.squares(xp.where(present[..., 1:, :], steps, 0.0))


class Diagnostics:
    """What `Fit.diagnose` finds. Row results line up with the input, with NaN for dropped rows.

    Attributes
    ----------
    fitted, residuals : array, (..., m) or (..., m, k)
    weights : array
        Those given, times those that the model estimated; ones if there are neither.
    """

    def __init__(self, fit: Fitted, X: Any, y: Any, weights: Any) -> None:
        backend, xp, state, model = fit.backend, fit.backend.xp, fit.state, fit.model
        self._fit, self._backend = fit, backend
        encoder = fit.encoder
        weights = weights if encoder is None else encoder.weights(X, weights)
        data = fit.data(X, y, weights)
        if encoder is not None and (labels := encoder.clusters(X)):
            data = clusters.read_labels(data, labels, model.missing)[0]
        self._check(data, given=weights is not None)
        self._foreign = False
        self._index = next((x for x in map(index_of, (X, y, weights)) if x is not None), None)
        real = state.rss.dtype
        effects = fit.effects(X, data.X, absent=None if data.weights is None else data.weights == 0)
        fitted = backend.detach(fit.predicted(data.X, state.level.dtype, effects))
        residuals = backend.cast(data.y, fitted.dtype) - fitted
        self._incomplete = data.incomplete
        weights = backend.full((fitted.shape[-2], 1), 1, real)
        weights = weights if data.weights is None else xp.astype(data.weights, real, copy=True)
        self._present = weights > 0
        self._repeats = (
            weights if model.weight_kind == "frequency" else backend.cast(self._present, real)
        )
        precisions = xp.ones_like(weights) if model.weight_kind == "frequency" else weights
        found = fit.kind.weights(data.X, residuals * xp.sqrt(precisions))
        if found is not None:
            weights, precisions = (
                xp.where(self._present, x * found, 0.0) for x in (weights, precisions)
            )
        self._scaled = xp.where(self._present, residuals * xp.sqrt(precisions), 0.0)
        self._weights = weights
        self.fitted, self.residuals = self._rows(fitted), self._rows(residuals)
        self.weights = self._rows(weights) if model.stacked else self._shared_rows(weights)
        if self._refusal() is None:
            data = replace(
                data, weights=None if data.weights is None and found is None else weights
            )
            own, *self._moments = evaluate(_measure, *arrays(data, state))
            self._leverage = xp.where(self._present, own * precisions, 0.0)
            if state.aliases is not None:  # a wide fit passes through every row, and keeps no root
                exact = (fit.inference.df_resid == 0) & self._present
                self._leverage = xp.where(exact, 1.0, self._leverage)
            self._foreign = self._are_other_rows()
            if not data.precision.double and backend.has_float64 and effects is None:
                (missed,) = evaluate(_missed, state.error, *arrays(data, state))
                self._scaled = self._scaled - xp.where(self._present, missed * precisions**0.5, 0.0)
            variances = replace(
                data, y=self._scaled**2, weights=None if data.weights is None else self._repeats
            )
            self._variance_fit = solve(variances, intercept=True, propagate=True, warn=False)

    def _check(self, data: Data, *, given: bool) -> None:
        model = self._fit.model
        if given != (model.weight_kind is not None):
            raise ValueError(
                "The fit has no weights, so its diagnostics take none. Leave weights out."
                if given
                else "The fit is weighted, so its diagnostics need the same weights. Pass weights= "
                "(for fit_gls with variances, their reciprocals)."
            )
        if model.missing != "propagate":
            data.require_finite()

    def _are_other_rows(self) -> bool:
        """The leverages of the rows fitted add up to the rank; those of a subset, to less."""
        backend, inference = self._backend, self._fit.inference
        count, nobs = backend.sum(self._repeats), self._fit.state.nobs
        excess = backend.sum(self._repeats * self._leverage) / inference.rank - 1
        too_many = count > nobs * (1 + _COUNT_TOLERANCE)
        if backend.flags(too_many)[0] and self._fit.state.clusters is not None:
            raise ValueError(
                "X has more complete rows than were fitted. If some were dropped for a missing "
                "cluster label, set their y to NaN."
            )
        wrong = (
            too_many
            | (excess > _TRACE_TOLERANCE)
            | ((count >= nobs) & (excess < -_TRACE_TOLERANCE))
        )
        return backend.flags(wrong)[0]

    def _refusal(self) -> str | None:
        if self._foreign:
            return "these are not the rows and weights that were fitted. Pass those"
        return self._fit.refusal(INFLUENCE)

    def _require(self, statistic: str) -> Any:
        if (reason := self._refusal()) is not None:
            raise InferenceError(f"Cannot give {statistic}: {reason}.")
        return self._backend.computing()

    def _blanked(self, x: Array) -> Array:
        xp = self._backend.xp
        return x if self._incomplete is None else xp.where(self._incomplete, xp.nan, x)

    def _rows(self, x: Array) -> Array:
        if self._backend.is_complex(x.dtype):
            x = self._backend.cast(x, self._fit.state.params.dtype)
        return self._fit.by_row(self._blanked(x))

    def _shared_rows(self, x: Array) -> Array:
        """(..., rows), for a result that is the same for every target."""
        return self._fit.unstacked(self._blanked(x))[..., 0] * 1

    def _by_design(self, x: Array) -> Array:
        return self._rows(x) if self._fit.model.stacked else self._shared_rows(x)

    @property
    def _one_minus_leverage(self) -> Array:
        """NaN where a row is absent, or has leverage 1."""
        xp, unit = self._backend.xp, unit_leverage.is_unit(self._backend, self._leverage)
        return xp.where(self._present & ~unit, 1 - self._leverage, xp.nan)

    @property
    def _standardised(self) -> Array:
        variances = self._fit.inference.variance * self._one_minus_leverage
        return self._scaled / self._backend.xp.sqrt(variances)

    @property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, (..., m)."""
        with self._require("leverage"):
            return self._by_design(self._leverage)

    @property
    def studentized(self) -> Array:
        """Each residual over its standard deviation, estimated without that row unless known."""
        with self._require("studentized residuals"):
            xp, df, internal = self._backend.xp, self._fit.inference.df_resid, self._standardised
            if self._fit.inference.known_variance:
                return self._rows(internal)
            # The residual sum of squares without the row, over σ².
            deleted = xp.where(internal * internal > df, 0.0, df - internal * internal)
            return self._rows(internal * xp.sqrt(xp.where(df > 1, df - 1, xp.nan) / deleted))

    @property
    def cooks_distance(self) -> Array:
        """How far the fit would move without each row."""
        with self._require("Cook's distance"):
            potential = self._leverage / (self._one_minus_leverage * self._fit.inference.rank)
            return self._rows(self._standardised**2 * potential)

    @property
    def vif(self) -> Array:
        """Variance inflation factors, one for each feature; infinite for collinear ones."""
        with self._require("variance inflation factors"):
            backend, xp, fit = self._backend, self._backend.xp, self._fit
            squares, sums, mass = self._moments
            spreads = squares - fit.inference.centred * sums * sums / mass
            constant = spreads <= _CONSTANT_SPREAD * backend.eps(squares.dtype) * squares
            vif = (
                xp.where(constant, xp.nan, spreads).mT
                * lengths(backend, fit.state.root, axis=-1) ** 2
            )
            if fit.inference.estimable is not None:
                vif = xp.where(fit.inference.estimable, vif, xp.inf)
            vif = vif[..., int(fit.model.intercept) :, :]
            return fit.by_row(vif) if fit.model.stacked else fit.unstacked(vif)[..., 0]

    @property
    def durbin_watson(self) -> Array:
        """Near 2 when successive weighted residuals are uncorrelated."""
        with self._require("the Durbin-Watson statistic"):
            backend, xp = self._backend, self._backend.xp
            total = xp.sum(self._repeats * self._scaled**2, axis=-2, keepdims=True)
            return self._fit.by_target(
                _successive_squares(backend, self._scaled, self._present) / total
            )

    @property
    def breusch_pagan(self) -> Test:
        """Koenker's test that the variance of the weighted residuals does not depend on X."""
        with self._require("the Breusch-Pagan test"):
            backend, xp, found = self._backend, self._backend.xp, self._variance_fit
            count = xp.sum(self._repeats, axis=-2, keepdims=True)
            statistic = count * xp.abs(1 - found.rss / found.total)
            statistic = xp.where(
                (found.rank > 1) & (self._fit.inference.mean_square > 0), statistic, xp.nan
            )
            pvalue = distributions.upper_chi_square(backend, statistic, found.rank - 1)
            return Test(self._fit.by_target(statistic), self._fit.by_target(pvalue))

    def plot(self, *, target: int = 0, member: int | tuple[int, ...] = ()) -> Any:
        """Four panels for one target of one batch member, as a matplotlib figure.

        They show residuals against fitted values, a normal Q-Q plot, scale-location and leverage.
        The last has contours of Cook's distance, or for a model without influence measures shows
        the weights. Each names its most extreme rows, by a pandas index or else by position.
        """
        fit, backend = self._fit, self._backend
        batch = fit.unstacked(self._scaled).shape[:-2]
        member = (member,) if isinstance(member, int) else member
        if len(member) != len(batch):
            raise ValueError(
                f"The fit has batch shape {tuple(batch)}. Choose one fit with member=."
            )

        def column(x: Array) -> Any:
            return backend.to_numpy(x[(*member, slice(None), target)]).astype(float)

        def own(x: Array) -> Any:
            return column(fit.unstacked(backend.xp.where(self._present, x, backend.xp.nan)))

        def public(x: Array) -> Any:
            return column(x[..., None] if fit.model.vector else x)

        with backend.computing():
            title = fit.model.targets[target] if fit.model.targets else ""
            rows = Plotted(public(self.fitted), public(self.residuals), self._index)
            if self._refusal() is None:
                rank = column(fit.unstacked(fit.inference.rank))[0]
                return four_panels(title, rows, own(self._standardised), own(self._leverage), rank)
            return four_panels(title, rows, None, own(self._weights))
