import contextlib
import itertools

import pytest

from .control_plane import control_plane, create_namespace
from .images import built, stand_ins
from .network import node_network
from .nodes import running_nodes
from .tools import tool

_namespace_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--images", action="store_true", help="Use the images of `make images`.")


@pytest.fixture(scope="session")
def images(pytestconfig):
    with built() if pytestconfig.option.images else contextlib.nullcontext(stand_ins()) as images:
        yield images


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm"):
        tool(name)
    with node_network(), control_plane(tmp_path_factory.mktemp("control-plane")) as api:
        yield api


@pytest.fixture(scope="session")
def new_namespace(api):
    return lambda level="restricted": create_namespace(api, f"ns{next(_namespace_numbers)}", level)


@pytest.fixture(scope="session")
def nodes(api, images, tmp_path_factory):
    with running_nodes(api, tmp_path_factory.mktemp("node"), images) as nodes:
        yield nodes


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (nodes := getattr(item, "funcargs", {}).get("nodes")):
        report.sections.append(("pods", nodes.describe()))
    return report
