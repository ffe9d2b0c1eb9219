"""scikit-learn estimators. For dense data, changing the import is the whole migration."""

import copy
import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .backends import NUMPY, Array, backend_of
from .extras import require
from .regression import frames
from .regression.data import read, unframe
from .regression.ordinary import fit_in_memory
from .regression.result import Fit
from .regression.ridge_cv import check_ridges, leave_one_out
from .regression.settings import Settings
from .solvers import inputs
from .solvers.building_blocks import require_finite
from .solvers.products import multiply
from .streaming.accumulator import Accumulator
from .streaming.resume import accumulator_of, gram_factor

require("sklearn", "anysolve.sklearn", "scikit-learn")

from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin  # noqa: E402
from sklearn.metrics import check_scoring, r2_score  # noqa: E402
from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, validate_data  # noqa: E402

__all__ = ["LinearRegression", "Ridge", "RidgeCV"]


def _on_device(x: Any) -> bool:
    """Whether this is another library's array, which must not go through NumPy."""
    return (
        inputs.is_array(x)
        and not isinstance(x, np.ndarray)
        and not type(x).__module__.startswith("dask")
    )


def _host(x: Any) -> Any:
    return backend_of(x).to_numpy(x) if _on_device(x) else x


def _is_numeric_frame(x: Any) -> bool:
    return (
        frames.is_table(x)
        and min(x.shape) > 0
        and all(map(frames.is_numeric, frames.wrap(x).schema.values()))
    )


class _Linear(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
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
        """Checked arguments. Targets and weights follow X's library, device and dtype, by position."""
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
        coef = result.coef if result.coef.ndim == 1 else result.coef.mT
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
            predicted = multiply(backend, X, slopes, precision.dtype(backend)) + self.intercept_
            if backend.flags(~backend.xp.isfinite(predicted))[0]:
                require_finite("X", X)
            return predicted[:, 0] if coef.ndim == 1 else predicted

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as scikit-learn defines it."""
        return float(r2_score(_host(y), _host(self.predict(X)), sample_weight=_host(sample_weight)))


class _Incremental(_Linear):
    positive: bool

    def _ridge(self, y: Array) -> Any:
        if self.positive:
            raise ValueError(
                f"positive=True is not supported by anysolve. Use scikit-learn's {type(self).__name__} for it."
            )
        return 0.0

    def _fit(self, X: Any, y: Any, weights: Any, method: str = "auto") -> Self:
        self._solve(X, y, weights, self._ridge(y), method)
        self._stream: Accumulator | None = None
        self._wide = X.shape[0] < X.shape[1] + bool(self.fit_intercept)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far. The result is the exact fit of them all."""
        first = not hasattr(self, "result_")
        X, y, weights = self._rows(X, y, sample_weight, reset=first)
        ridge = self._ridge(y)
        if first:
            stream = Accumulator(intercept=self.fit_intercept)
        elif self._stream is not None:
            stream = copy.copy(self._stream)
        elif self._wide:
            raise ValueError(
                "partial_fit cannot continue a fit() on fewer rows than columns, which keeps no "
                "factor. Pass those rows to partial_fit too."
            )
        else:
            stream = accumulator_of(self.result_)
        stream.update(X, y, weights)
        stream._flush()
        self._adopt(stream._fit(ridge, ridge_by_target=np.ndim(ridge) > 0, quiet=True))
        self._stream, self._wide = stream, False
        return self


class LinearRegression(_Incremental):
    """Ordinary least squares, with scikit-learn's parameters and attributes.

    `result_` is the `anysolve.Fit`. `copy_X`, `tol` and `n_jobs` have no effect, since X is never
    modified and the solution is exact. `positive=True` is refused.
    """

    _flattens = False

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        self.fit_intercept, self.copy_X, self.tol = fit_intercept, copy_X, tol
        self.n_jobs, self.positive = n_jobs, positive

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._rows(X, y, sample_weight)
        self._fit(X, y, weights)
        if self._wide:  # such a fit keeps no factor to take them from later
            self._singular = _singular_values(X, y, weights, intercept=self.fit_intercept)
        return self

    @property
    def rank_(self) -> int:
        """Of the centred features."""
        check_is_fitted(self)
        return int(self.result_.rank) - self.result_._model.intercept

    @property
    def singular_(self) -> Array:
        """The singular values of the centred, weighted features."""
        check_is_fitted(self)
        if self._wide:
            return self._singular
        result, first = self.result_, int(self.result_._model.intercept)
        triangle = np.linalg.qr(gram_factor(result), mode="r")[first:, first:]
        values = np.linalg.svd(triangle, compute_uv=False)
        return result._backend.asarray(values, result.params.dtype)


def _singular_values(X: Any, y: Any, weights: Any, *, intercept: bool) -> Array:
    data = read(X, y, weights).detached()
    backend, xp, rows = data.backend, data.backend.xp, data.X.shape[0]
    with backend.computing():
        dtype = data.precision.dtype(backend)
        weights = backend.full((rows, 1), 1, dtype) if data.weights is None else data.weights
        X = xp.where(weights > 0, backend.cast(data.X, dtype), 0.0)
        X = X - xp.sum(weights * X, axis=0) / xp.sum(weights) if intercept else X
        return xp.linalg.svdvals(backend.triangle((X * xp.sqrt(weights)).mT[None, ...])[0, ...])


class Ridge(_Incremental):
    """Ridge regression, with scikit-learn's parameters and attributes.

    `alpha` may have one penalty for each target, and `result_` is the `anysolve.Fit`. `copy_X`,
    `max_iter`, `tol` and `random_state` have no effect. Iterative solvers and `positive=True`
    are refused.
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha, self.fit_intercept, self.copy_X = alpha, fit_intercept, copy_X
        self.max_iter, self.tol, self.solver = max_iter, tol, solver
        self.positive, self.random_state = positive, random_state

    def _ridge(self, y: Array) -> Any:
        super()._ridge(y)
        if self.solver not in ("auto", "cholesky", "svd"):
            raise ValueError(
                f'solver={self.solver!r} is not supported by anysolve. Use "auto", which is exact.'
            )
        alpha = np.ravel(inputs.small_parameter(NUMPY, "alpha", self.alpha))
        if not np.all((alpha >= 0) & np.isfinite(alpha)):
            raise ValueError(f"alpha={self.alpha!r} must be finite and not negative.")
        targets = 1 if y.ndim == 1 else y.shape[1]
        if alpha.size not in (1, targets):
            raise ValueError(
                f"alpha has {alpha.size} penalties but y has {targets} targets. Pass one, or one a target."
            )
        return alpha if alpha.size > 1 else float(alpha[0])

    def _adopt(self, result: Fit) -> Self:
        self.n_iter_ = 1
        self.solver_ = "svd" if self.solver == "svd" else "cholesky"
        return super()._adopt(result)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(
            *self._rows(X, y, sample_weight), "svd" if self.solver == "svd" else "auto"
        )


class _Predictions(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Lets a scorer judge predictions that exist already."""

    def predict(self, predictions: Array) -> Array:
        return predictions


class RidgeCV(_Linear):
    """Ridge regression that chooses `alpha_`, with scikit-learn's parameters and attributes.

    `cv=None` is exact leave-one-out, from one decomposition, so `gcv_mode` has no effect. Any
    other `cv` is one of scikit-learn's splitters, or a number of folds.
    """

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: str | Callable[..., float] | None = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas, self.fit_intercept, self.scoring = alphas, fit_intercept, scoring
        self.cv, self.gcv_mode = cv, gcv_mode
        self.store_cv_results, self.alpha_per_target = store_cv_results, alpha_per_target

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._rows(X, y, sample_weight)
        vars(self).pop("cv_results_", None)
        alphas = np.ravel(inputs.small_parameter(NUMPY, "alphas", self.alphas))
        scores = (self._leave_one_out if self.cv is None else self._by_folds)(X, y, weights, alphas)
        best = np.argmax(np.where(np.isnan(scores), -np.inf, scores), axis=-1)
        self.alpha_, self.best_score_ = alphas[best], np.nanmax(scores, axis=-1)
        if scores.ndim == 1:
            self.alpha_, self.best_score_ = float(self.alpha_), float(self.best_score_)
            if self.cv is None and self.alpha_per_target and y.ndim == 2:
                self.best_score_ = np.array([self.best_score_])
        return self._solve(X, y, weights, self.alpha_)

    def _by_folds(self, X: Any, y: Any, weights: Any, alphas: np.ndarray) -> np.ndarray:
        for option in ("store_cv_results", "alpha_per_target"):
            if getattr(self, option):
                raise ValueError(f"cv!=None and {option}=True are incompatible. Use cv=None.")
        ridge = Ridge(fit_intercept=self.fit_intercept)
        # scikit-learn splits row numbers, so the data itself stays on its device.
        data = read(X, y, weights)
        folds = _Folds(ridge, lambda: (data.X, y, weights))
        search = GridSearchCV(
            folds,
            {"ridge__alpha": alphas},
            cv=self.cv,
            scoring=self.scoring,
            refit=False,
            error_score="raise",
        )
        extra = {} if weights is None else {"sample_weight": _host(weights)}
        search.fit(np.arange(data.X.shape[0]), _host(y), **extra)
        return np.asarray(search.cv_results_["mean_test_score"])

    def _leave_one_out(self, X: Any, y: Any, weights: Any, alphas: np.ndarray) -> np.ndarray:
        """The score of each penalty, for each target if they choose separately."""
        data = read(X, y, weights)
        backend, (rows, targets) = data.backend, data.y.shape
        separately = self.alpha_per_target and targets > 1
        keep = self.store_cv_results or self.scoring is not None
        with backend.computing():
            found = leave_one_out(
                data,
                check_ridges(backend, alphas, "alphas"),
                intercept=self.fit_intercept,
                keep=keep,
            )
            if self.scoring is not None:
                found = backend.cast(backend.detach(data.y), found.dtype)[..., None] - found
            elif keep:
                found = (
                    found * found
                    if weights is None
                    else found * found * backend.detach(data.weights)[..., None]
                )
            if self.store_cv_results:
                self.cv_results_ = backend.cast(found[:, 0, :] if data.vector else found, y.dtype)
            if self.scoring is None:
                scores = -backend.to_numpy(backend.xp.sum(found, axis=0)) / rows
                return np.asarray(scores if separately else scores.mean(axis=0))
        scorer, truth, predictions = check_scoring(self, self.scoring), _host(data.y), _host(found)
        extra = {} if weights is None else {"sample_weight": _host(weights)}
        columns: list[Any] = list(range(targets)) if separately or data.vector else [slice(None)]
        scores = np.array(
            [
                [
                    scorer(_Predictions(), predictions[:, j, i], truth[:, j], **extra)
                    for i in range(len(alphas))
                ]
                for j in columns
            ]
        )
        return np.asarray(scores if separately else scores[0])


class _Folds(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A ridge whose samples are row numbers into data that stays where it is."""

    def __init__(self, ridge: Ridge, source: Callable[[], tuple[Array, Array, Array]]) -> None:
        self.ridge, self.source = ridge, source

    def _taken(self, rows: np.ndarray) -> list[Array]:
        backend = backend_of(self.source()[0])
        return [
            x if x is None else backend.take(x, backend.asarray(rows, backend.arange(0).dtype))
            for x in self.source()
        ]

    def fit(self, rows: np.ndarray, y: Any = None, sample_weight: Any = None) -> Self:
        self.ridge.fit(*self._taken(rows))
        return self

    def predict(self, rows: np.ndarray) -> Array:
        return _host(self.ridge.predict(self._taken(rows)[0]))
