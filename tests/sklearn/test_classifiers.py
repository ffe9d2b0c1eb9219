"""The ridge classifiers, and ridges for many targets, against scikit-learn's."""

import numpy as np
import pytest
from helpers import close, draw
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.model_selection import LeaveOneOut, cross_val_score

from anysolve import sklearn as ours

ALPHAS = [0.01, 3, 30, 1000]


def labelled(rng, kind):
    X = draw(rng, (60, 4)) + 1
    scores = X[:, :3] + draw(rng, (60, 3))
    labels = {
        "numbers": 10 * scores.argmax(axis=1),
        "two words": np.where(scores[:, 0] > 0.5, "yes", "no"),
        "multilabel": (scores > 1).astype(int),
    }
    return X, labels[kind], rng.uniform(0.5, 2, 60)


@pytest.mark.parametrize("kind", ["numbers", "two words", "multilabel"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RidgeClassifier", {"alpha": 3, "class_weight": "balanced"}),
        ("RidgeClassifierCV", {"alphas": ALPHAS, "store_cv_results": True}),
        ("RidgeClassifierCV", {"alphas": ALPHAS, "cv": 3, "class_weight": "balanced"}),
        ("RidgeClassifierCV", {"alphas": ALPHAS, "cv": 3, "scoring": "f1_macro"}),
    ],
)
def test_against_scikit_learn(rng, name, options, kind):
    X, y, weights = labelled(rng, kind)
    found, peer = (getattr(m, name)(**options).fit(X, y, weights) for m in (ours, linear_model))
    for attribute in ("coef_", "intercept_", "alpha_", "best_score_", "cv_results_"):
        if hasattr(peer, attribute):
            assert_allclose(
                getattr(found, attribute), getattr(peer, attribute), strict=attribute == "coef_"
            )
    assert_array_equal(found.classes_, peer.classes_)
    assert_array_equal(found.predict(X), peer.predict(X))
    assert found.score(X, y, weights) == pytest.approx(peer.score(X, y, weights))


@pytest.mark.parametrize("kind", ["numbers", "two words"])
def test_leave_one_out_accuracy(rng, kind):
    X, y, _ = labelled(rng, kind)
    expected = cross_val_score(linear_model.RidgeClassifier(3), X, y, cv=LeaveOneOut()).mean()
    found = ours.RidgeClassifierCV([3], scoring="accuracy").fit(X, y)
    assert found.best_score_ == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"alphas": ALPHAS, "cv": 3}])
def test_labels_stay_on_the_device(lib, rng, options):
    X, y, _ = labelled(rng, "numbers")
    name = "RidgeClassifierCV" if options else "RidgeClassifier"
    found = getattr(ours, name)(**options).fit(lib(X), lib(y))
    peer = getattr(linear_model, name)(**options).fit(X, y)
    close(lib, found.decision_function(lib(X)), peer.decision_function(X))
    assert_array_equal(lib.host(found.predict(lib(X))), peer.predict(X))
    assert_array_equal(lib.host(found.classes_), peer.classes_)
    found.fit(lib(X), y)
    assert isinstance(found.classes_, np.ndarray)
    assert_array_equal(lib.host(found.predict(lib(X))), peer.predict(X))


def test_an_alpha_for_each_of_many_targets_can_be_continued(rng):
    X, Y, alpha = draw(rng, (300, 20)) + 1, draw(rng, (300, 30)), rng.uniform(0.1, 100, 30)
    found = ours.Ridge(alpha).fit(X[:200], Y[:200])
    assert_allclose(found.coef_, linear_model.Ridge(alpha).fit(X[:200], Y[:200]).coef_)
    found.partial_fit(X[200:], Y[200:])
    assert_allclose(found.coef_, linear_model.Ridge(alpha).fit(X, Y).coef_)
