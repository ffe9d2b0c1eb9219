"""The MPS back end's routes, on the simulated card. None of this runs on Apple's hardware."""

import numpy as np
import pytest
from helpers import draw
from numpy.testing import assert_allclose

import anysolve
from anysolve import backends

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.family("torch")

from anysolve.backends.mps_backend import MpsBackend  # noqa: E402


@pytest.fixture(autouse=True)
def as_mps(card, monkeypatch):
    monkeypatch.setattr(backends, "_backends", {})
    monkeypatch.setattr(backends, "_known", {})
    monkeypatch.setattr(backends, "_backend_class", lambda x: MpsBackend)


def run(card, call, *arrays):
    """The result on the host, after checking that it took no kernel that MPS lacks."""
    results = []
    cost = card.record(lambda: results.append(call(*(torch.tensor(x).cuda() for x in arrays))))
    lacking = {"linalg_qr", "geqrf", "_linalg_eigh", "_linalg_svd"}
    if np.iscomplexobj(arrays[0]):
        lacking |= {"linalg_solve_triangular", "linalg_cholesky_ex"}
    assert not lacking & set(cost.operations)
    assert not cost.flops["float64"]
    return results[0].numpy(force=True)


@pytest.mark.parametrize("method", ["auto", "qr", "pinv", "cholesky", "svd"])
@pytest.mark.parametrize("shape", [(40, 4), (4, 9)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_every_method(card, rng, method, shape, dtype):
    A, b = draw(rng, shape, dtype), draw(rng, shape[:1], dtype)
    if method in ("auto", "svd"):
        A[:, -1] = A[:, 0]
    x = run(card, lambda A, b: anysolve.lstsq(A, b, method=method).x, A, b)
    assert_allclose(x, np.linalg.lstsq(A, b, rcond=1e-5)[0], atol=1e-5)


def test_robust_errors_with_a_row_of_unit_leverage(card, rng):
    X, y = draw(rng, (40, 3), np.float32), draw(rng, (40,), np.float32)
    X[1:, 0] = 0

    def errors(X, y):
        with pytest.warns(anysolve.LeverageWarning):
            return anysolve.fit(X, y, cov_type="HC3").stderr

    assert_allclose(run(card, errors, X, y), errors(X, y), rtol=1e-3)


def test_f_tests_of_many_rows_are_right_or_refused(card, rng):
    X, y = rng.standard_normal((400_000, 4), np.float32), np.float32(rng.random(400_000) < 0.3)
    on_card = [torch.tensor(x).cuda() for x in (X, y)]
    full, smaller = anysolve.fit(*on_card), anysolve.fit(on_card[0][:, :3], on_card[1])
    assert_allclose(float(full.fvalue), anysolve.fit(X, y).fvalue, atol=0.02)
    with pytest.raises(anysolve.InferenceError, match="wald_test"):
        full.compare(smaller)
