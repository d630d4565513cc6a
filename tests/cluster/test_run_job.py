"""deploy/run-job.yaml, which trains with paramd-run and without the chart."""

import json
import re

import pytest
import yaml

from .tools import ROOT, wait_until

HELPERS = ROOT / "tests/python/helpers"


def objects():
    return list(yaml.safe_load_all((ROOT / "deploy/run-job.yaml").read_text()))


def test_the_recipe_is_accepted_without_a_warning(api, new_namespace):
    words = ["apply", "--dry-run=server", "--warnings-as-errors", "--filename=-", "--output=name"]
    names = api.kubectl(*words, f"--namespace={new_namespace()}", input=yaml.dump_all(objects()))
    assert len(names.split()) == len(objects())


@pytest.mark.nodes
@pytest.mark.timeout(600)
def test_the_first_pod_is_lost_and_then_evicted_at_no_cost(api, nodes, new_namespace, pytestconfig):
    if pytestconfig.option.images:
        pytest.skip("the image lacks the test's script")
    namespace, recipe = new_namespace(), objects()
    (container,) = recipe[-1]["spec"]["template"]["spec"]["containers"]
    container["command"] = ["env", "--chdir=/tmp", *container["command"]]
    container["args"] = [str(HELPERS / "hosts_script.py"), "2", "4"]
    variables = {"REPORTS": "/tmp", "PARAMD_SNAPSHOT_EVERY_SECONDS": "0"}
    container["env"] += [{"name": name, "value": value} for name, value in variables.items()]
    api.kubectl("apply", f"--namespace={namespace}", "--filename=-", input=yaml.dump_all(recipe))

    def pods_at(step, launches):
        """The pods, once their workers have been started so often and are at that step."""
        pods = sorted(
            (pod for pod in nodes.pods(namespace) if not pod.life.done()), key=lambda pod: pod.name
        )
        logs = [pod.log.split(" starts at step ")[1:] for pod in pods]
        has_started = list(map(len, logs)) == launches
        return has_started and all(f"at step {step}" in log[-1] for log in logs) and pods

    def survives(pod):
        address = re.findall(r" at (\S+), with data", pod.log)[-1]
        ask = f"paramctl --address {address} --credentials /data/paramd/credentials-* --json status"
        return json.loads(pod.exec("sh", "-c", ask))["jobs"][0]["survives"]

    def go_on(step, pods):
        for pod in pods:
            (pod.sandbox.volumes["tmp"] / f"go-{step}").touch()

    first, second = wait_until(lambda: pods_at(2, [1, 1]), "the first steps")
    wait_until(lambda: survives(second) == "NODE", "the standbys")
    nodes.lose(first.node)
    api.delete("nodes", None, first.node)  # A cloud's controller does this.
    go_on(2, wait_until(lambda: pods_at(2, [1, 2]), "the lost pod's replacement"))

    first, _ = wait_until(lambda: pods_at(4, [1, 2]), "more steps")
    wait_until(lambda: survives(second) == "NODE", "the standbys")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first.name}}
    api.create("pods", namespace, eviction, f"{first.name}/eviction")
    first, _ = pods = wait_until(lambda: pods_at(4, [1, 3]), "the evicted pod's replacement")
    go_on(4, pods)

    wait = ["wait", "--for=condition=Complete", "--timeout=120s", "job/paramd-run"]
    api.kubectl(*wait, f"--namespace={namespace}")
    assert re.findall(r"starts at step (\d)", second.log) == ["0", "2", "4"]
    assert "the weights are those of plain PyTorch" in first.log
