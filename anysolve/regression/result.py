"""`Fit`: one class for every model, wherever its data was."""

import math
import os
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate

import numpy as np

from ..arguments import arrays as inputs
from ..backends import NUMPY, Array, eager, record
from ..errors import InferenceError
from ..linalg.decompositions import require_finite
from ..linalg.lstsq import lstsq
from . import archive, frames, hypotheses, nested
from .diagnostics import Diagnostics
from .fitted import Fitted
from .inference import Inference
from .intervals import intervals, new_weights
from .kind import PREDICTION_INTERVAL
from .labels import by_parameter
from .outcomes import Contrast, Test
from .predictor import Predictor
from .report import summary as tables
from .report.rendering import Summary, Table


def _inferential[**Arguments, Result](
    method: Callable[Concatenate["Fit", Arguments], Result],
) -> Callable[Concatenate["Fit", Arguments], Result]:
    """Refuse a statistic where it has no meaning, and compute it on the fit's device."""

    @wraps(method)
    def guarded(self: "Fit", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        self._fitted.require(method.__name__)
        with self._backend.computing():
            return method(self, *args, **kwargs)

    return eager(guarded)


class Fit(Predictor):
    """A fitted linear model. It holds no reference to its data.

    Results are in the input's library and on its device. `params`, `coef`, `intercept` and
    `predict` carry gradients; nothing else does. What cannot be estimated is NaN, and `summary`
    says why. What has no meaning for the model raises `InferenceError`.
    """

    @property
    def _inference(self) -> Inference:
        return self._fitted.inference

    def _on_host(self) -> Fitted:
        return self.to(np.empty(0))._fitted

    @property
    @_inferential
    def df_resid(self) -> Array:
        """`nobs` less `rank`."""
        return self._fitted.count(self._inference.df_resid)

    @property
    @_inferential
    def stderr(self) -> Array:
        """Standard errors, from the chosen covariance, shaped as `params`."""
        return self._fitted.by_row(self._inference.stderr)

    @property
    @_inferential
    def tvalues(self) -> Array:
        """`params` over `stderr`."""
        inference = self._inference
        return self._fitted.by_row(inference.t_statistic(inference.params, inference.stderr))

    @property
    @_inferential
    def pvalues(self) -> Array:
        """Two-sided, from Student's t; for absolute weights, from the normal distribution."""
        inference = self._inference
        return self._fitted.by_row(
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
        return self._fitted.interval(
            inference.params, inference.stderr * inference.t_quantile(level)
        )

    @property
    @_inferential
    def sigma(self) -> Array:
        """The residual standard deviation; for a robust fit, its scale; for absolute weights, 1."""
        return self._fitted.by_target(self._inference.sigma)

    @property
    @_inferential
    def r2(self) -> Array:
        """Weighted; uncentred if there is neither an intercept nor a constant column."""
        return self._fitted.by_target(self._inference.r2)

    @property
    @_inferential
    def r2_adj(self) -> Array:
        """R², adjusted for the degrees of freedom."""
        return self._fitted.by_target(self._inference.r2_adj)

    @property
    @_inferential
    def fvalue(self) -> Array:
        """The F statistic for all slopes being zero, under the chosen covariance."""
        return self._fitted.by_target(self._inference.overall_f[0])

    @property
    @_inferential
    def f_pvalue(self) -> Array:
        """The p-value of `fvalue`."""
        return self._fitted.by_target(self._inference.overall_f[1])

    @property
    @_inferential
    def chi2(self) -> Test:
        """For absolute weights, the goodness of fit: Σw·r², on `df_resid` degrees of freedom."""
        if not self._inference.known_variance:
            raise InferenceError(
                "Cannot give chi2: this fit estimates σ from its residuals, so they cannot test "
                'it. Fit with weights=1 / variances and weight_kind="absolute".'
            )
        return Test(*map(self._fitted.by_target, self._inference.chi2))

    @property
    @_inferential
    def loglik(self) -> Array:
        """The Gaussian log-likelihood at its maximum."""
        return self._fitted.by_target(self._inference.loglik)

    @property
    @_inferential
    def aic(self) -> Array:
        """-2·loglik + 2·rank, as in statsmodels. R also counts σ, and is 2 higher."""
        return self._fitted.by_target(2 * (self._inference.rank - self._inference.loglik))

    @property
    @_inferential
    def bic(self) -> Array:
        """-2·loglik + rank·log(nobs)."""
        inference = self._inference
        penalty = inference.rank * self._backend.xp.log(self._state.nobs)
        return self._fitted.by_target(penalty - 2 * inference.loglik)

    @_inferential
    def predict_interval(
        self, X: Any, *, level: float = 0.95, kind: str = "prediction", weights: Any = None
    ) -> Array:
        """Intervals for new rows, with low and high along a last axis.

        "confidence" covers the mean; "prediction" covers a new observation. Its `weights`, on the
        scale of the fit's own, are one number, one a row, or for a formula fit a column's name.
        They are 1 by default, but a fit with absolute weights needs them.
        """
        inputs.one_of("kind", kind, ("prediction", "confidence"))
        if kind == "prediction":
            self._fitted.require(PREDICTION_INTERVAL)
        features = self._backend.detach(self._fitted.features(X)[0])
        weights = new_weights(self._fitted, weights, X, features) if kind == "prediction" else None
        return intervals(self._fitted, features, level, weights)

    def _combinations(self, name: str, given: Any) -> tuple[Array, bool]:
        rows = inputs.small_parameter(self._backend, name, by_parameter(name, given, self.names))
        count = self._state.params.shape[-2]
        if rows.ndim not in (1, 2) or rows.shape[-1] != count or math.prod(rows.shape) == 0:
            note = " (the intercept comes first)" if self._model.intercept else ""
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, but needs {count} entries a row, one for "
                f"each of params{note}."
            )
        matrix = self._backend.cast(self._backend.detach(rows), self._inference.dtype)
        matrix = matrix[None, :] if rows.ndim == 1 else matrix
        require_finite(name, matrix)
        return matrix, rows.ndim == 1

    @_inferential
    def contrast(self, c: Any) -> Contrast:
        """The t test of ``c @ params = 0``. A matrix `c` gives one test a row.

        `c` may be text in the fit's `names`, such as "a - 2*b" or "a = 1, b = c". A dict, a series
        or a frame's columns are matched with `names` too, and those left out are 0.

        Examples
        --------
        >>> import anysolve
        >>> line = anysolve.fit([0, 1, 2, 3], [1.0, 3.1, 4.9, 7.0])
        >>> test = line.contrast("Intercept + 2*x0 = 5")
        >>> round(float(test.estimate), 2), round(float(test.pvalue), 2)
        (4.99, 0.87)
        """
        inference, offsets, values = self._inference, 0.0, 0.0
        if hypotheses.is_text(c):
            text = hypotheses.parse("c", c, self.names)
            c = text.rows[0] if isinstance(c, str) and len(text.rows) == 1 else text.rows
            offsets, values = (
                self._backend.asarray(x[:, None], inference.dtype)
                for x in (text.offsets, text.values)
            )
        rows, single = self._combinations("c", c)
        estimate = inference.estimate(rows) + offsets
        stderr = inference.errors(*inference.basis_of(rows))
        t = inference.t_statistic(estimate - values, stderr)
        shape = self._fitted.by_target if single else self._fitted.by_row
        return Contrast(shape(estimate), shape(stderr), shape(t), shape(inference.t_pvalue(t)))

    @_inferential
    def wald_test(self, R: Any, q: Any = None) -> Test:
        """The joint F test of ``R @ params = q``, where `q` has one entry a row, by default 0.

        `R` may have labels, as in `contrast`, or be text such as "a = 0, b - c = 1".
        """
        if hypotheses.is_text(R):
            text = hypotheses.parse("R", R, self.names)
            if q is not None and (text.equated or text.offsets.any()):
                raise ValueError(f"R={R!r} holds its own values. Leave q out.")
            R, q = text.rows, text.values - text.offsets if q is None else q
        if frames.is_table(R):
            frames.check_indexes({"R": R, "q": q})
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
        return Test(*map(self._fitted.by_target, self._inference.wald(rows, values)[1:]))

    @eager
    def compare(self, smaller: "Fit") -> Test:
        """The F test that this fit is no better than `smaller`, whose columns it must span.

        It uses this fit's covariance. For a robust one, the `names` of `smaller` must be among
        this fit's, and come from a frame or a formula.

        Raises
        ------
        ValueError
            If the fits plainly differ in their rows, weights or targets, or are not nested.
        """
        if not isinstance(smaller, Fit):
            raise TypeError(f"smaller must be a Fit, but is {type(smaller).__name__}.")
        for each in (self, smaller):
            each._fitted.require("compare")
        with NUMPY.computing():
            found = nested.compare(self._on_host(), smaller._on_host())
        with self._backend.computing():
            moved = (self._backend.asarray(x, self._inference.dtype) for x in found)
            return Test(*map(self._fitted.by_target, moved))

    # Reports

    @_inferential
    def anova(self, *, by_term: bool = False) -> Table:
        """The analysis of variance, as a dict of NumPy columns.

        By default it is the classical table: regression, residual and total. `by_term` gives the
        type II table, with a row for each term of a formula or else each column. A term is tested
        after all those that do not contain it, under the fit's covariance.
        """
        if by_term not in (True, False):
            raise TypeError(f"by_term={by_term!r} must be True or False.")
        return tables.anova_by_term(self._on_host()) if by_term else tables.anova(self._fitted)

    def table(self, level: float = 0.95) -> Table:
        """The coefficient table, as a dict of NumPy columns ready for a data frame."""
        return tables.coefficients(self._fitted, level)

    def summary(self) -> Summary:
        """The regression table. It prints as text, and renders as HTML in a notebook."""
        return tables.summarise(self._fitted)

    def diagnose(self, X: Any, y: Any = None, *, weights: Any = None) -> Diagnostics:
        """Residuals, leverage and influence of the rows fitted. Pass their weights too."""
        with self._backend.computing():
            return Diagnostics(self._fitted, X, y, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to an `.npz` file, atomically. `anysolve.load` reads it."""
        if self._encoder is not None:
            raise ValueError(
                "A formula fit cannot be saved: a formula is code, which the format does not hold. "
                "Pickle it, fit on the encoded columns with fit(), or export table()."
            )
        archive.save_fit(path, self._state, self._model)


record(Fit, ("_state", "_model", "_encoder"), static=("_model", "_encoder"))
