"""What the estimators share: scikit-learn's input rules, `predict` and `score`."""

import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ..backends import NUMPY, Array, backend_of
from ..regression import frames
from ..regression.data import unframe
from ..regression.ordinary import fit_in_memory
from ..regression.result import Fit
from ..regression.settings import Settings
from ..solvers import inputs
from ..solvers.building_blocks import require_finite
from ..solvers.products import multiply


def _on_device(x: Any) -> bool:
    """Whether this is another library's array, which must not go through NumPy."""
    return (
        inputs.is_array(x)
        and not isinstance(x, np.ndarray)
        and not type(x).__module__.startswith("dask")
    )


def on_host(x: Any) -> Any:
    return backend_of(x).to_numpy(x) if _on_device(x) else x


def _is_numeric_frame(x: Any) -> bool:
    return (
        frames.is_table(x)
        and min(x.shape) > 0
        and all(map(frames.is_numeric, frames.wrap(x).schema.values()))
    )


class Linear(MultiOutputMixin, RegressorMixin, BaseEstimator):
    fit_intercept: bool
    #: Whether a single column of targets gives a 1-D `coef_`, as it does for scikit-learn's ridges.
    _flattens = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = True
        return tags

    def _features(self, X: Any, *, reset: bool) -> Any:
        if _on_device(X) and X.ndim != 2:
            raise ValueError(
                f"Expected a 2D array, but X has shape {tuple(X.shape)}. Reshape your data."
            )
        if _on_device(X) or _is_numeric_frame(X):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        # The solve finds NaN and infinity without a pass of its own.
        dtypes = [np.float64, np.float32]
        return validate_data(self, X, reset=reset, dtype=dtypes, ensure_all_finite=False)

    def _rows(
        self, X: Any, y: Any, sample_weight: Any, *, reset: bool = True
    ) -> tuple[Any, Any, Any]:
        """Checked arguments. y and the weights follow X's library, device and dtype."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        X = self._features(X, reset=reset)
        sample = unframe("X", X.head(1))[0] if frames.is_frame(X) else X
        backend, precision, _ = inputs.gather({"X": sample})
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.full(X.shape[0], sample_weight)

        def follow(name: str, values: Any) -> Array:
            if not _on_device(values):
                values = check_array(
                    values, ensure_2d=False, ensure_all_finite=False, input_name=name
                )
            return backend.cast(
                inputs.move(backend, inputs.gather({name: values})[2][0]), precision.dtype(backend)
            )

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

    def _adopt(self, result: Fit) -> Self:
        coef = result.coef
        coef = coef if coef.ndim == 1 else coef.mT
        self.coef_ = coef[0, :] if self._flattens and coef.shape[:-1] == (1,) else coef
        self.intercept_ = result.intercept if self.fit_intercept else 0.0
        self.result_ = result
        return self

    def _solve(self, X: Any, y: Any, weights: Any, ridge: Any, method: str = "auto") -> Self:
        settings = Settings(self.fit_intercept, weights, ridge=ridge, method=method)
        return self._adopt(
            fit_in_memory(X, y, settings, adapter=True, ridge_by_target=np.ndim(ridge) > 0)
        )

    def predict(self, X: Any) -> Array:
        """The fitted values, in the library and on the device of the training data."""
        check_is_fitted(self)
        backend = backend_of(self.coef_)
        if inputs.is_array(X) and (backend_of(X) if _on_device(X) else NUMPY) is not backend:
            raise ValueError(
                f"Inputs passed to {type(self).__name__}.predict() must use the same namespace "
                f"and the same device as those passed to fit(). Move X to {backend.device} as a "
                f"{type(self.coef_).__module__.partition('.')[0]} array."
            )
        named = {"coef_": self.coef_, "X": unframe("X", self._features(X, reset=False))[0]}
        _, precision, (coef, X) = inputs.gather(named)
        with backend.computing():
            slopes = coef[:, None] if coef.ndim == 1 else coef.mT
            predicted = multiply(X, slopes, precision.dtype(backend)) + self.intercept_
            if backend.flags(~backend.xp.isfinite(predicted))[0]:
                require_finite("X", X)
            return predicted[:, 0] if coef.ndim == 1 else predicted

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as scikit-learn defines it."""
        return float(
            r2_score(on_host(y), on_host(self.predict(X)), sample_weight=on_host(sample_weight))
        )
