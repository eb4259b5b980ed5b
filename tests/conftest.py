from importlib.metadata import version

import matplotlib
import pytest
from cases import CASES, LANGUAGE, params
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--legacy", action="store_true", help="run the tests of TransformerLens 3")


def pytest_collection_modifyitems(config, items):
    legacy = config.getoption("--legacy")
    if legacy and not version("transformer-lens").startswith("3."):
        raise pytest.UsageError("--legacy needs TransformerLens 3. Run: make test-legacy")
    others = [item for item in items if bool(item.get_closest_marker("legacy")) != legacy]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if bool(item.get_closest_marker("legacy")) == legacy]


@pytest.fixture(params=params(CASES))
def case(request):
    """Each host in turn."""
    return CASES[request.param]


@pytest.fixture(params=params(LANGUAGE))
def language(request):
    """Each host with a causal language model in turn."""
    return CASES[request.param]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")
