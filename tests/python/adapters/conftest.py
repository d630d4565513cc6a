import pytest

from outages import KILLS, UnreliableCluster


@pytest.fixture
def unreliable(start_anew, tmp_path_factory, monkeypatch, request):
    """Takes the place of the session's cluster, and has the test's `disk`, if any.

    Its faults are kills of daemons, unless the test gives others as an indirect parameter.
    """
    if "disk" in request.fixturenames:
        request.getfixturevalue("disk")
    faults = getattr(request, "param", KILLS)
    with UnreliableCluster(tmp_path_factory.mktemp("cluster"), faults) as cluster:
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        yield cluster


@pytest.fixture
def repeats(caplog):
    """Counts the steps that this process has computed again."""
    return lambda: caplog.text.count("computes a step again")
