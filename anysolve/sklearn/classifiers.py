"""`RidgeClassifier` and `RidgeClassifierCV`: a ridge fit to targets of +1 and -1 for each class."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import column_or_1d

from ..backends import Array, Backend, backend_of
from .base import LinearModel, on_device, on_host, refuse_masks
from .incremental import Ridge, solver_name
from .ridge_cv import ChoosesAlpha


def _labels(decisions: Array, classes: Array, *, multilabel: bool) -> Array:
    """On the device of the decisions, unless the classes are text."""
    backend = backend_of(decisions)
    with backend.computing():
        if multilabel or decisions.ndim == 1:
            chosen = backend.cast(decisions > 0, backend.index_dtype)
        else:
            chosen = backend.xp.argmax(decisions, axis=1)
        if multilabel:
            return chosen
        if backend_of(classes) is backend:
            return backend.take(classes, chosen)
        classes = on_host(classes)
        if classes.dtype.kind in "biuf":
            return backend.take(_placed(backend, classes), chosen)
        return classes[on_host(chosen)]


def _placed(backend: Backend, classes: np.ndarray) -> Array:
    double = backend.floating(double=True)  # which some devices narrow
    return backend.asarray(classes, double if classes.dtype == float else None)


class _Decisions(ClassifierMixin, BaseEstimator):
    """Lets a scorer judge decision values that exist already."""

    def __init__(self, classes: np.ndarray, multilabel: bool) -> None:
        self.classes, self.classes_, self.multilabel = classes, classes, multilabel

    def decision_function(self, decisions: np.ndarray) -> np.ndarray:
        return decisions[:, 0] if decisions.shape[1:] == (1,) else decisions

    def predict(self, decisions: np.ndarray) -> Array:
        return _labels(self.decision_function(decisions), self.classes, multilabel=self.multilabel)


class _Classifier(ClassifierMixin, LinearModel):
    class_weight: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _encoded(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any, np.ndarray]:
        """X, the targets and the weights as `_rows` gives them, and the labels on the host."""
        self._require_targets(y)
        refuse_masks(y=y)
        labels, binarizer = on_host(y), LabelBinarizer(pos_label=1, neg_label=-1)
        targets = binarizer.fit_transform(labels).astype(np.float32)
        self._multilabel = binarizer.y_type_.startswith("multilabel")
        labels = np.asarray(labels) if self._multilabel else column_or_1d(labels, warn=True)
        X, targets, weights = self._rows(X, targets, sample_weight)
        backend, classes = backend_of(targets), binarizer.classes_
        self.classes_ = _placed(backend_of(y), classes) if on_device(y) else classes
        if self.class_weight is None or self.class_weight == {}:
            return X, targets, weights, labels
        by_class = compute_sample_weight(self.class_weight, labels)
        by_class = backend.asarray(by_class, backend.floating(double=True))
        if weights is not None and weights.shape != by_class.shape:
            raise ValueError(
                f"sample_weight has {weights.shape[0]} entries but y has {len(labels)} labels. "
                "Pass one weight a row."
            )
        return X, targets, by_class if weights is None else weights * by_class, labels

    def decision_function(self, X: Any) -> Array:
        """(m, classes), or for two classes (m,), where a positive value means `classes_[1]`."""
        return self._fitted_values(X, "decision_function")

    def predict(self, X: Any) -> Array:
        """The labels, on the device of the training data unless they are text."""
        decisions = self._fitted_values(X, "predict")
        if self.classes_.shape[0] == 1:
            decisions = -abs(decisions)
        return _labels(decisions, self.classes_, multilabel=self._multilabel)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of labels that are predicted correctly."""
        refuse_masks(y=y, sample_weight=sample_weight)
        truth, predicted = on_host(y), on_host(self.predict(X))
        return float(accuracy_score(truth, predicted, sample_weight=on_host(sample_weight)))


class RidgeClassifier(_Classifier):
    """Classification by ridge regression, with scikit-learn's parameters and attributes.

    `result_` is the `anysolve.Fit`, and the parameters that `Ridge` has act as they do there.
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        class_weight: Any = None,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha, self.class_weight, self.fit_intercept = alpha, class_weight, fit_intercept
        self.solver, self.positive, self.random_state = solver, positive, random_state
        self.copy_X, self.max_iter, self.tol = copy_X, max_iter, tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, targets, weights, _ = self._encoded(X, y, sample_weight)
        ridge = Ridge(self.alpha, solver=self.solver, positive=self.positive)._ridge(targets)
        self._solve(X, targets, weights, ridge, "svd" if self.solver == "svd" else "auto")
        self.n_iter_, self.solver_ = 1, solver_name(self)
        return self


class RidgeClassifierCV(_Classifier, ChoosesAlpha):
    """`RidgeClassifier` that chooses `alpha_`, with scikit-learn's parameters and attributes.

    `cv=None` is exact leave-one-out, by default judged by the squared error. A number of folds is
    stratified, and folds are by default judged by accuracy.
    """

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: str | Callable[..., float] | None = None,
        cv: Any = None,
        class_weight: Any = None,
        store_cv_results: bool = False,
    ) -> None:
        self.alphas, self.cv, self.scoring = alphas, cv, scoring
        self.fit_intercept, self.class_weight = fit_intercept, class_weight
        self.store_cv_results = store_cv_results

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """`groups` go to the splitter."""
        X, targets, weights, labels = self._encoded(X, y, sample_weight)
        return self._choose(X, targets, weights, groups, truth=labels)

    def _candidate(self) -> RidgeClassifier:
        candidate = RidgeClassifier(fit_intercept=self.fit_intercept)
        candidate.classes_, candidate._multilabel = self.classes_, self._multilabel
        return candidate

    def _stand_in(self) -> _Decisions:
        return _Decisions(on_host(self.classes_), self._multilabel)
