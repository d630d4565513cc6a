import itertools

import pytest

from .control_plane import control_plane, create_namespace
from .network import node_network
from .node import running_node
from .tools import tool

_namespace_numbers = itertools.count()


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
def node(api, tmp_path_factory):
    with running_node(api, tmp_path_factory.mktemp("node")) as node:
        yield node


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (node := getattr(item, "funcargs", {}).get("node")):
        report.sections.append(("pods", node.describe()))
    return report
