"""What the estimators share: scikit-learn's input rules, `predict` and `score`."""

import numbers
from contextlib import suppress
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ..arguments import arrays as inputs
from ..arguments import integers
from ..backends import NUMPY, Array, Backend, backend_of
from ..linalg.decompositions import require_finite
from ..linalg.products import multiply
from ..regression import frames
from ..regression.data import unframe
from ..regression.fitted import holding
from ..regression.ordinary import fit_in_memory
from ..regression.result import Fit
from ..regression.settings import Settings

#: Terms that exceed their sum by this power of eps have cancelled: a fifth of its digits.
_CANCELLATION_POWER = -0.2
#: Enough predictions to tell their size.
_SAMPLED_ROWS = 256


def on_device(x: Any) -> bool:
    """Whether this is another library's array, which must not go through NumPy."""
    return (
        inputs.is_array(x)
        and not isinstance(x, np.ndarray)
        and not type(x).__module__.startswith("dask")
    )


def on_host(x: Any) -> Any:
    return backend_of(x).to_numpy(x) if on_device(x) else x


def refuse_masks(**named: Any) -> None:
    """scikit-learn's checks would drop a mask, and use the values under it."""
    for name, values in named.items():
        if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
            raise TypeError(
                f"{name} has masked entries, whose mask would be ignored. Fill them, or leave out "
                "their rows."
            )


def _is_numeric_frame(x: Any) -> bool:
    return (
        frames.is_table(x)
        and min(x.shape) > 0
        and all(map(frames.is_numeric, frames.wrap(x).schema.values()))
    )


def _cancelled(backend: Backend, X: Array, slopes: Array, predicted: Array) -> Array:
    """Whether the terms of the first prediction dwarf the typical one, for each target."""
    xp, some = backend.xp, predicted[: min(predicted.shape[0], _SAMPLED_ROWS), :]
    row, sizes = (xp.abs(backend.cast(x, some.dtype)) for x in (X[: min(X.shape[0], 1), :], slopes))
    eps = backend.eps(backend.floating(double=backend.describe(slopes.dtype)[1] != 32))
    typical = xp.sqrt(backend.squares(some) / some.shape[0])
    return row @ sizes > eps**_CANCELLATION_POWER * typical


class LinearModel(BaseEstimator):
    """What regressors and classifiers share."""

    fit_intercept: bool
    positive = False
    #: Whether a single column of targets gives a 1-D `coef_`, as it does for scikit-learn's ridges.
    _flattens = True
    #: Whether the features, and so the coefficients, are double precision.
    _double = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = True
        return tags

    def _features(self, X: Any, *, reset: bool) -> Any:
        refuse_masks(X=X)
        if on_device(X) and X.ndim != 2:
            raise ValueError(
                f"Expected a 2D array, but X has shape {tuple(X.shape)}. Reshape your data."
            )
        if on_device(X) or _is_numeric_frame(X):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        # The solve finds NaN and infinity without a pass of its own.
        dtypes = [np.float64, np.float32, np.float16, np.int64, np.uint64]
        return validate_data(self, X, reset=reset, dtype=dtypes, ensure_all_finite=False)

    def _require_targets(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    def _rows(
        self, X: Any, y: Any, sample_weight: Any, *, reset: bool = True
    ) -> tuple[Any, Any, Any]:
        """Checked arguments. y and the weights follow X's library and device, and are not rounded.

        X alone decides the precision of the coefficients.
        """
        self._require_targets(y)
        refuse_masks(y=y, sample_weight=sample_weight)
        X = self._features(X, reset=reset)
        sample = unframe("X", X.head(1))[0] if frames.is_frame(X) else X
        backend, precision, _ = inputs.gather({"X": sample})
        self._double = precision.double or (not reset and self._double)
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.full(X.shape[0], sample_weight)

        def follow(name: str, values: Any) -> Array:
            if not on_device(values):
                values = check_array(
                    values, ensure_2d=False, ensure_all_finite=False, input_name=name
                )
            values = inputs.move(backend, inputs.gather({name: values})[2][0], keep_integers=True)
            if name == "y" and integers.can_round(backend, values.dtype):
                return values  # the fit judges what a conversion would lose
            return backend.cast(values, holding(backend, values, precision.dtype(backend)))

        y, weights = (
            follow("y", y),
            None if sample_weight is None else follow("sample_weight", sample_weight),
        )
        if weights is not None and weights.ndim != 1:
            raise ValueError(
                f"sample_weight has shape {tuple(weights.shape)}, but must be 1D or a scalar."
            )
        if y.ndim > 2:
            raise ValueError(f"y has shape {tuple(y.shape)}, but must be 1D or 2D.")
        return X, y, weights

    def _coefficients(self, result: Fit) -> tuple[Array, Any]:
        """`coef_` and `intercept_`, in scikit-learn's shapes and X's precision."""
        backend = backend_of(result.params)
        dtype = backend.floating(
            double=self._double, complex_=backend.is_complex(result.params.dtype)
        )
        coef = backend.cast(result.coef, dtype)
        coef = coef if coef.ndim == 1 else coef.mT
        coef = coef[0, :] if self._flattens and coef.shape[:-1] == (1,) else coef
        return coef, backend.cast(result.intercept, dtype) if self.fit_intercept else 0.0

    def _adopt(self, result: Fit) -> Self:
        self.coef_, self.intercept_ = self._coefficients(result)
        self.result_ = result
        return self

    def _solve(self, X: Any, y: Any, weights: Any, ridge: Any, method: str = "auto") -> Self:
        settings = Settings(self.fit_intercept, weights, ridge=ridge, method=method)
        settings.bounds = (0.0, None) if self.positive else None
        by_target = np.ndim(ridge) > 0
        return self._adopt(
            fit_in_memory(
                X, y, settings, adapter=True, ridge_by_target=by_target, double=self._double
            )
        )

    def _is_as_fitted(self) -> bool:
        """Callers may assign to `coef_` and `intercept_`, and expect `predict` to follow."""
        if not hasattr(self, "result_"):
            return False
        pairs = zip(self._coefficients(self.result_), (self.coef_, self.intercept_), strict=True)
        return all(np.array_equal(on_host(fitted), on_host(now)) for fitted, now in pairs)

    def _in_fitted_namespace(self, X: Any, method: str) -> Any:
        backend = backend_of(self.coef_)
        if backend is NUMPY and on_device(X) and not get_config()["array_api_dispatch"]:
            with suppress(TypeError, ValueError, RuntimeError):  # NumPy cannot read a GPU's memory
                X = np.asarray(backend_of(X).detach(X))
        if inputs.is_array(X) and (backend_of(X) if on_device(X) else NUMPY) is not backend:
            raise ValueError(
                f"Inputs passed to {type(self).__name__}.{method}() must use the same namespace "
                f"and the same device as those passed to fit(). Move X to {backend.device} as a "
                f"{type(self.coef_).__module__.partition('.')[0]} array."
            )
        return X

    def _fitted_values(self, X: Any, method: str) -> Array:
        check_is_fitted(self)
        X = self._features(self._in_fitted_namespace(X, method), reset=False)
        named = {"coef_": self.coef_, "X": unframe("X", X)[0]}
        backend, precision, (coef, X) = inputs.gather(named)
        xp, dtype = backend.xp, precision.dtype(backend)
        with backend.computing():
            slopes = coef[:, None] if coef.ndim == 1 else coef.mT
            predicted = multiply(X, slopes, holding(backend, X, dtype)) + self.intercept_
            cancelled = _cancelled(backend, X, slopes, predicted)
            not_finite, cancelled = backend.flags(~xp.isfinite(predicted), cancelled)
            if not_finite:
                require_finite("X", X)
            if cancelled and self._is_as_fitted():  # the Fit measures from the data's centre
                predicted = xp.reshape(self.result_.predict(X), predicted.shape)
            predicted = backend.cast(predicted, dtype)
            return predicted[:, 0] if coef.ndim == 1 else predicted


class Linear(MultiOutputMixin, RegressorMixin, LinearModel):
    def predict(self, X: Any) -> Array:
        """The fitted values, in the library and on the device of the training data."""
        return self._fitted_values(X, "predict")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as scikit-learn defines it."""
        refuse_masks(y=y, sample_weight=sample_weight)
        return float(
            r2_score(on_host(y), on_host(self.predict(X)), sample_weight=on_host(sample_weight))
        )
