"""Options and fixtures for all tests. support/__init__.py says how to use the pool of ranks."""

import os

import pytest
import torch
from support import RankError
from support.pool import Pool

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer to the Hub
os.environ["USE_HUB_KERNELS"] = "NO"  # or on a GPU, from_pretrained() downloads kernels


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where the ranks compute")
    parser.addoption("--rank-timeout", type=float, default=300, help="seconds until a rank counts as hung")
    parser.addoption("--examples", type=int, help="try this many new random models in the property test")


def graphs_of(item):
    """Cases that differ only in the world, or in a stage below 3, run in a row and share their graphs."""
    params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    if "stage" not in params:
        return item.nodeid
    return item.path, item.originalname, repr(params | {"stage": params["stage"] == 3, "world": None})


def pytest_collection_modifyitems(items):
    rows = {}
    for item in items:
        rows.setdefault(graphs_of(item), []).append(item)
    items[:] = [item for row in rows.values() for item in row]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    for value in item.funcargs.values():
        if isinstance(value, Pool):
            value.expect(graphs_of(item))
    return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(RankError):  # the rank's traceback says it all
        report.longrepr = "\n".join([str(call.excinfo.value), *getattr(call.excinfo.value, "__notes__", [])])
    return report


def _pool(device, request, tmp_path_factory):
    pool = Pool(device, tmp_path_factory.mktemp("ranks"), request.config.getoption("--rank-timeout"))
    yield pool
    pool.restart()


@pytest.fixture(scope="session")
def cpu_ranks(request, tmp_path_factory):
    yield from _pool("cpu", request, tmp_path_factory)


@pytest.fixture(scope="session")
def cuda_ranks(request, tmp_path_factory):
    yield from _pool("cuda", request, tmp_path_factory)


@pytest.fixture
def ranks(request):
    device = "cuda" if request.node.get_closest_marker("gpu") else request.config.getoption("--device")
    return request.getfixturevalue(f"{device}_ranks")
