"""`Fit`: one class for every model, wherever its data was."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np

from ..backends import Array, Backend, backend_of, eager
from ..errors import InferenceError
from ..solvers import inputs
from ..solvers.api import lstsq
from ..solvers.building_blocks import require_finite
from ..solvers.layout import per_member, per_target
from ..solvers.products import multiply
from . import archive
from .collinearity import parameter_names
from .data import Data, read, unframe
from .inference import Inference
from .state import Model, State
from .weighting import modelled_variance

if TYPE_CHECKING:
    from .diagnostics import Diagnostics
    from .summary import Summary, Table

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIKELIHOOD = {"loglik", "aic", "bic"}
_SQUARES = {"r2", "r2_adj", "anova", "a prediction interval"}
#: For each model, the statistics that have no meaning there, and why.
_MEANINGLESS = {
    "least squares": (set(), ""),
    "gls": ({"a prediction interval"}, "the error variance of a new row is not known"),
    "fgls": (_LIKELIHOOD, "its weights are estimated, and not by maximum likelihood"),
    "huber": (_LIKELIHOOD | _SQUARES | {"fvalue", "f_pvalue"}, "it does not minimise squares"),
    "expectile": (_LIKELIHOOD | _SQUARES | {"sigma"}, "it does not estimate the mean"),
}
_MEANINGLESS["bisquare"] = _MEANINGLESS["huber"]


class Encoder(Protocol):
    """Turns a formula fit's frames into its columns."""

    formula: str
    has_weights: bool

    def features(self, frame: Any) -> Any: ...

    def targets(self, frame: Any) -> Any: ...

    def weights(self, frame: Any, given: Any) -> Any: ...


@dataclass(frozen=True, eq=False)
class Test:
    """A test's statistic and p-value, for each batch member and target."""

    statistic: Array
    pvalue: Array

    __test__ = False  # not for pytest to collect


@dataclass(frozen=True, eq=False)
class Contrast:
    """A linear combination of the parameters, with its t test against zero."""

    estimate: Array
    stderr: Array
    statistic: Array
    pvalue: Array


def _inferential(
    method: Callable[Concatenate["Fit", Arguments], Result],
) -> Callable[Concatenate["Fit", Arguments], Result]:
    """Refuse a statistic where it has no meaning, and compute it on the fit's device."""

    @wraps(method)
    def guarded(self: "Fit", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        self._require(method.__name__)
        with self._backend.computing():
            return method(self, *args, **kwargs)

    return guarded


class Fit:
    """A fitted linear model. It holds no reference to its data.

    Results are in the input's library and on its device. `params`, `coef`, `intercept` and
    `predict` carry gradients; nothing else does. What cannot be estimated is NaN, and `summary`
    says why. What has no meaning for the model raises `InferenceError`.
    """

    def __init__(self, state: State, model: Model, encoder: Encoder | None = None) -> None:
        self._state, self._model, self._encoder = state, model, encoder

    def __repr__(self) -> str:
        return f"<Fit: {self._model.kind}, params of shape {tuple(self.params.shape)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_state", "_model", "_encoder")}

    @property
    def _backend(self) -> Backend:
        return backend_of(self._state.params)

    @cached_property
    def _inference(self) -> Inference:
        return Inference(self._state, self._model)

    # From the state's shapes and dtypes to the caller's

    def _unstacked(self, x: Array) -> Array:
        backend, params = self._backend, self._state.params
        if backend.describe(x.dtype)[0] == "real":
            x = backend.cast(x, backend.real(params[..., :0]).dtype)
        batch = np.broadcast_shapes(tuple(params.shape[:-2]), tuple(x.shape[:-2]))
        if tuple(x.shape[:-2]) != batch or x.shape[-1] != params.shape[-1]:
            x = backend.xp.broadcast_to(x, (*batch, x.shape[-2], params.shape[-1]))
        return x[..., 0].mT if self._model.stacked else x

    def _by_row(self, x: Array) -> Array:
        """(..., rows, k), or (..., rows) for vector targets."""
        x = self._unstacked(x)
        return x[..., 0] if self._model.vector else x

    def _by_target(self, x: Array) -> Array:
        return per_target(self._unstacked(x), vector=self._model.vector)

    def _by_member(self, x: Array) -> Array:
        if self._model.stacked:
            x = self._unstacked(x)
            return per_member(x[..., :1], x)
        return per_member(x, self._state.params)

    def _count(self, x: Array) -> Array:
        backend = self._backend
        whole = self._model.weight_kind != "frequency"
        return self._by_member(backend.cast(x, self._state.rank.dtype) if whole else x)

    def _interval(self, centre: Array, half: Array) -> Array:
        centre = self._backend.cast(centre, half.dtype)
        return self._backend.xp.stack(
            [self._by_row(centre - half), self._by_row(centre + half)], axis=-1
        )

    # Coefficients

    @property
    def params(self) -> Array:
        """The intercept, if there is one, and then `coef`."""
        params = self._state.params
        params = params[..., 0].mT if self._model.stacked else params
        return params[..., 0] if self._model.vector else params

    @property
    def coef(self) -> Array:
        """(..., n) or (..., n, k)."""
        return self._by_row(self._state.params[..., int(self._model.intercept) :, :])

    @property
    def intercept(self) -> Array:
        """(...) or (..., k); zero for a fit without one."""
        params = self._state.params
        if self._model.intercept:
            return self._by_target(params[..., :1, :])
        with self._backend.computing():
            return self._by_target(self._backend.zeros((1, 1), params.dtype))

    @property
    def names(self) -> list[str]:
        """One for each of `params`."""
        count = self._state.params.shape[-2]
        return parameter_names(self._model.columns, count, intercept=self._model.intercept)

    @property
    def rank(self) -> Array:
        """Of the design, counting the intercept."""
        return self._by_member(self._state.rank)

    @property
    def ridge(self) -> Array:
        """The penalty that was given, or chosen."""
        state = self._state
        with self._backend.computing():
            ridge = self._backend.xp.zeros_like(state.nobs) if state.ridge is None else state.ridge
            return self._by_target(ridge) if self._model.stacked else self._by_member(ridge)

    @property
    def nobs(self) -> Array:
        """The rows of nonzero weight, or the sum of frequency weights."""
        with self._backend.computing():
            return self._count(self._state.nobs)

    # New data

    def _check_width(self, X: Array) -> None:
        if X.shape[-1] != (width := self._state.params.shape[-2] - self._model.intercept):
            raise ValueError(
                f"X has {X.shape[-1]} columns but the model was fitted on {width}. "
                "Pass the same features, without a column for the intercept."
            )

    def _features(self, X: Any) -> tuple[Array, inputs.Precision]:
        """(..., m, n) features on the fit's device, and the precision of their predictions."""
        model, params = self._model, self._state.params
        X = unframe("X", X if self._encoder is None else self._encoder.features(X), model.columns)[
            0
        ]
        _, precision, (_, X) = inputs.gather({"the fit": params, "X": X})
        width = params.shape[-2] - model.intercept
        if X.ndim < 2:
            X = self._backend.xp.reshape(X, (-1, 1) if width == 1 else (1, -1))
        self._check_width(X)
        X = X[..., None, :, :] if model.stacked else X
        inputs.check_batches({"the fit": params, "X": X})
        return X, precision

    def _data(self, X: Any, y: Any, weights: Any = None) -> Data:
        """Rows to judge the fit on, read and dropped as its own were."""
        model = self._model
        if self._encoder is not None:
            y = self._encoder.targets(X) if y is None else y
            X, weights = self._encoder.features(X), self._encoder.weights(X, weights)
        elif y is None:
            raise TypeError("y is missing. Only a formula fit finds it in the frame.")
        data = read(
            X,
            y,
            weights,
            columns=model.columns,
            targets=None if model.vector else model.targets,
            like=self._state.params,
        )
        self._check_width(data.X)
        k = self._unstacked(self._state.params).shape[-1]
        if data.y.shape[-1] != k:
            raise ValueError(f"y has {data.y.shape[-1]} targets but the model was fitted on {k}.")
        data = data.detached()
        data = data.complete_rows() if model.missing == "drop" else data
        return data.stacked() if model.stacked else data

    def _predicted(self, X: Array, dtype: Any) -> Array:
        backend, state = self._backend, self._state
        if not self._model.intercept:
            return multiply(backend, X, state.params, dtype)
        # Measure from the data's centre, where offset and intercept do not cancel. The term in
        # brackets is zero, and carries the intercept's gradient.
        shift, slopes = backend.cast(state.shift[..., 1:], dtype), state.params[..., 1:, :]
        rounding = multiply(backend, shift - state.shift[..., 1:], backend.detach(slopes), dtype)
        at_shift = state.params[..., :1, :] + multiply(backend, shift, slopes, dtype)
        level = backend.cast(state.level, dtype) + rounding + (at_shift - backend.detach(at_shift))
        return multiply(backend, X, slopes, dtype, shift) + level

    @eager
    def predict(self, X: Any) -> Array:
        """The fitted values for new rows, (..., m) or (..., m, k). A row with a NaN gives NaN.

        A frame's columns are matched by name. A 1-D `X` is one row, unless there is one feature.
        """
        with self._backend.computing():
            X, precision = self._features(X)
            predicted = self._predicted(X, precision.dtype(self._backend))
            predicted = predicted[..., 0].mT if self._model.stacked else predicted
            return predicted[..., 0] if self._model.vector else predicted

    def score(self, X: Any, y: Any = None) -> Array:
        """scikit-learn's R² on these rows: about their own mean, and averaged over the targets."""
        backend, xp = self._backend, self._backend.xp
        with backend.computing():
            data = self._data(X, y)
            dtype = backend.floating(double=True, complex_=data.precision.complex_)
            y = backend.cast(data.y, dtype)
            misses = y - backend.detach(self._predicted(data.X, dtype))
            present = backend.full((y.shape[-2], 1), 1, xp.bool)
            present = present if data.incomplete is None else ~data.incomplete
            if self._model.missing != "propagate":
                data.require_finite()
            count = xp.sum(backend.cast(present, backend.real(y).dtype), axis=-2, keepdims=True)
            for _ in range(2):  # the second pass takes a constant target to exactly zero
                y = xp.where(present, y, 0.0)
                y = y - xp.sum(y, axis=-2, keepdims=True) / count
            rss, total = (backend.squares(xp.where(present, each, 0.0)) for each in (misses, y))
            r2 = xp.where(total == 0, backend.cast(rss == 0, rss.dtype), 1 - rss / total)
            r2 = xp.mean(self._unstacked(r2), axis=-1, keepdims=True)
            return per_member(r2, r2)

    # Inference

    def _refusal(self, statistic: str) -> str | None:
        """Why this statistic has no meaning here, or None if it has one."""
        backend, state = self._backend, self._state
        if state.ridge is not None and backend.flags(state.ridge > 0)[0]:
            return (
                "a ridge fit is biased by design, so the usual errors and tests do not hold. "
                "Fit with ridge=0 for inference, or judge this fit with score()"
            )
        if backend.is_complex(state.params.dtype):
            return "inference needs real data. Fit the real and imaginary parts as real rows"
        refused, reason = _MEANINGLESS[self._model.kind]
        return f"this is a {self._model.kind} fit, and {reason}" if statistic in refused else None

    def _require(self, statistic: str) -> None:
        if (reason := self._refusal(statistic)) is not None:
            raise InferenceError(f"Cannot give {statistic}: {reason}.")

    @property
    @_inferential
    def df_resid(self) -> Array:
        """`nobs` less `rank`."""
        return self._count(self._inference.df_resid)

    @property
    @_inferential
    def stderr(self) -> Array:
        """Standard errors, from the chosen covariance, shaped as `params`."""
        return self._by_row(self._inference.stderr + 0)

    @property
    @_inferential
    def tvalues(self) -> Array:
        """`params` over `stderr`."""
        inference = self._inference
        return self._by_row(inference.t_statistic(inference.params, inference.stderr))

    @property
    @_inferential
    def pvalues(self) -> Array:
        """Two-sided, from Student's t."""
        inference = self._inference
        return self._by_row(
            inference.t_pvalue(inference.t_statistic(inference.params, inference.stderr))
        )

    @property
    @_inferential
    def covariance(self) -> Array:
        """Of `params`: (..., n, n), or (..., k, n, n) for many targets."""
        covariance = self._backend.cast(self._inference.covariance, self._state.params.dtype)
        covariance = covariance[..., 0, :, :] if self._model.stacked else covariance
        return covariance[..., 0, :, :] if self._model.vector else covariance

    @_inferential
    def conf_int(self, level: float = 0.95) -> Array:
        """Confidence intervals for `params`, with low and high along a last axis."""
        inference = self._inference
        return self._interval(inference.params, inference.half_width(inference.stderr, level))

    @property
    @_inferential
    def sigma(self) -> Array:
        """The residual standard deviation; for a robust fit, its scale."""
        return self._by_target(self._inference.sigma)

    @property
    @_inferential
    def r2(self) -> Array:
        """Weighted; uncentred if there is neither an intercept nor a constant column."""
        return self._by_target(self._inference.r2)

    @property
    @_inferential
    def r2_adj(self) -> Array:
        """R², adjusted for the degrees of freedom."""
        return self._by_target(self._inference.r2_adj)

    @property
    @_inferential
    def fvalue(self) -> Array:
        """The F statistic for all slopes being zero, under the chosen covariance."""
        return self._by_target(self._inference.overall_f[0] + 0)

    @property
    @_inferential
    def f_pvalue(self) -> Array:
        """The p-value of `fvalue`."""
        return self._by_target(self._inference.overall_f[1] + 0)

    @property
    @_inferential
    def loglik(self) -> Array:
        """The Gaussian log-likelihood at its maximum."""
        return self._by_target(self._inference.loglik)

    @property
    @_inferential
    def aic(self) -> Array:
        """-2·loglik + 2·rank, as in statsmodels. R also counts σ, and is 2 higher."""
        return self._by_target(2 * (self._inference.rank - self._inference.loglik))

    @property
    @_inferential
    def bic(self) -> Array:
        """-2·loglik + rank·log(nobs)."""
        inference = self._inference
        penalty = inference.rank * self._backend.xp.log(self._state.nobs)
        return self._by_target(penalty - 2 * inference.loglik)

    @_inferential
    def predict_interval(self, X: Any, *, level: float = 0.95, kind: str = "prediction") -> Array:
        """Intervals for new rows, with low and high along a last axis.

        `kind="confidence"` covers the mean; `"prediction"` covers a new observation of weight 1.
        """
        inputs.one_of("kind", kind, ("prediction", "confidence"))
        backend, xp, inference = self._backend, self._backend.xp, self._inference
        X = backend.cast(backend.detach(self._features(X)[0]), inference.dtype)
        rows = X
        if self._model.intercept:
            rows = xp.concat([backend.full((*X.shape[:-1], 1), 1, X.dtype), X], axis=-1)
        stderr = inference.errors(*inference.basis_of(rows))
        if kind == "prediction":
            self._require("a prediction interval")
            noise = inference.variance
            if self._state.variance_model is not None:
                noise = noise * modelled_variance(backend, self._state, X)
            stderr = xp.sqrt(stderr * stderr + noise)
        return self._interval(
            backend.detach(self._predicted(X, X.dtype)), inference.half_width(stderr, level)
        )

    def _combinations(self, name: str, given: Any) -> tuple[Array, bool]:
        rows = inputs.small_parameter(self._backend, name, given)
        count = self._state.params.shape[-2]
        if rows.ndim not in (1, 2) or rows.shape[-1] != count or math.prod(rows.shape) == 0:
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, but needs {count} entries a row, one for "
                f"each of params{' (the intercept comes first)' if self._model.intercept else ''}."
            )
        matrix = self._backend.cast(self._backend.detach(rows), self._inference.dtype)
        matrix = matrix[None, :] if rows.ndim == 1 else matrix
        require_finite(name, matrix)
        return matrix, rows.ndim == 1

    @_inferential
    def contrast(self, c: Any) -> Contrast:
        """The t test of ``c @ params = 0``. A matrix `c` gives one test a row."""
        inference, (rows, single) = self._inference, self._combinations("c", c)
        estimate, stderr = inference.estimate(rows), inference.errors(*inference.basis_of(rows))
        t = inference.t_statistic(estimate, stderr)
        shape = self._by_target if single else self._by_row
        return Contrast(shape(estimate), shape(stderr), shape(t), shape(inference.t_pvalue(t)))

    @_inferential
    def wald_test(self, R: Any, q: Any = None) -> Test:
        """The joint F test of ``R @ params = q``, where `q` has one entry a row and defaults to zero."""
        backend, rows = self._backend, self._combinations("R", R)[0]
        count = rows.shape[0]
        if lstsq(backend.to_numpy(rows).T, np.zeros(rows.shape[1])).rank < count:
            raise ValueError(
                "The rows of R are linearly dependent. Drop the redundant restrictions."
            )
        values = inputs.small_parameter(backend, "q", 0.0 if q is None else q)
        if tuple(values.shape) not in ((), (count,)):
            raise ValueError(
                f"q has shape {tuple(values.shape)}, but R has {count} rows. Pass one value a row."
            )
        values = backend.xp.reshape(backend.cast(backend.detach(values), rows.dtype), (-1, 1))
        return Test(*map(self._by_target, self._inference.wald(rows, values)))

    # Reports

    @_inferential
    def anova(self) -> "Table":
        """The analysis of variance (regression, residual, total), as a dict of NumPy columns."""
        from .summary import anova

        return anova(self)

    def table(self, level: float = 0.95) -> "Table":
        """The coefficient table, as a dict of NumPy columns ready for a data frame."""
        from .summary import coefficients

        return coefficients(self, level)

    def summary(self) -> "Summary":
        """The regression table. It prints as text, and renders as HTML in a notebook."""
        from .summary import summarise

        return summarise(self)

    def diagnose(self, X: Any, y: Any = None, *, weights: Any = None) -> "Diagnostics":
        """Residuals, leverage and influence of the rows that were fitted. Pass their weights too."""
        from .diagnostics import Diagnostics

        with self._backend.computing():
            return Diagnostics(self, X, y, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to an `.npz` file, atomically. `anysolve.load` reads it."""
        if self._encoder is not None:
            raise ValueError(
                "A formula fit cannot be saved: a formula is code, which the format does not hold. "
                "Fit on the encoded columns with fit(), or export table()."
            )
        archive.save_fit(path, self._state, self._model)
