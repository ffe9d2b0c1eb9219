import random
from collections import defaultdict
from functools import cache
from pathlib import Path

import libraries
import numpy as np
import pytest

from anysolve.backends.base import FAST_FLOAT64

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"

load = cache(libraries.load)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(libraries.FAMILIES),
        help="run only the tests for this back end; by default, every one that is installed",
    )
    parser.addoption("--require-gpu", action="store_true", help="fail if a back end has no GPU")
    parser.addoption(
        "--slow-float64", action="store_true", help="any real card takes the routes of a GeForce"
    )
    parser.addoption("--exhaustive", action="store_true", help="run every case everywhere")


def families(config):
    return config.getoption("--backend") or list(filter(libraries.installed, libraries.FAMILIES))


def names(config):
    return [name for family in families(config) for name in libraries.FAMILIES[family]]


def pytest_configure(config):
    config.addinivalue_line("markers", "float64: needs a device with float64")
    config.addinivalue_line("markers", "family(name): has no `lib`, and belongs to this back end")
    config.addinivalue_line("markers", "not_simulated: needs what the simulated card lacks")
    config.addinivalue_line("markers", "slow(name, cases=0): run so few there, unless --exhaustive")
    if config.getoption("--slow-float64"):
        FAST_FLOAT64.clear()
    if config.getoption("--require-gpu"):
        for name in names(config):
            if name in ("torch-cuda", "cupy") and not load(name).on_gpu:
                raise pytest.UsageError(f"--require-gpu, but {load(name).description}")
        if not any(load(name).on_gpu for name in names(config)):
            raise pytest.UsageError("--require-gpu, but no chosen back end runs on a GPU")


def pytest_terminal_summary(terminalreporter, config):
    for name in names(config):
        terminalreporter.write_line(f"{name} ran on: {load(name).description}")


def pytest_generate_tests(metafunc):
    if "lib" in metafunc.fixturenames:
        chosen = names(metafunc.config)
        if metafunc.definition.get_closest_marker("float64"):
            chosen = [name for name in chosen if load(name).has_float64]
        metafunc.parametrize("lib", chosen, indirect=True)


def pytest_collection_modifyitems(config, items):
    """Tests without `lib` run once. A slow library runs the first case of each, or a few."""
    kept, cases = set(), defaultdict(list)
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        marker = item.get_closest_marker("family")
        if "lib" in given:
            cases[given["lib"], item.function].append(item)
        elif (marker.args[0] if marker else "numpy") not in families(config):
            continue
        elif given.get("device") == "cuda":
            cases["torch-cuda", item.function].append(item)
        else:
            kept.add(item)
    for (name, _), own in cases.items():
        most = load(name).most_cases
        for marker in own[0].iter_markers("slow"):
            if most is not None and marker.args[0] == name:
                most = marker.kwargs.get("cases", 0)
        if most is None or config.getoption("--exhaustive"):
            most = len(own)
        # A seeded draw, since a fixed step would fall in with the period of some parameter.
        others = random.Random(0).sample(own[1:], max(min(most, len(own)) - 1, 0))
        kept.update(own[: min(most, 1)], others)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture
def lib(request):
    library = load(request.param)
    with library.context():
        yield library


@pytest.fixture
def card():
    """A card with slow float64, which counts what it is asked to do."""
    from posing_card import card_like

    with card_like("RTX4090") as counting:
        yield counting


@pytest.fixture
def rng():
    return np.random.default_rng(2027)


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"the public reference data is not at {SHARED}")
    return SHARED
