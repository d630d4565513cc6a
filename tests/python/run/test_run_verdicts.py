"""When paramd-run restarts the workers."""

import signal

import pytest

from paramd._run.progress import Progress
from paramd._run.verdict import Budget, Fault, judge

KILLED, RAISED = -signal.SIGKILL, 1


def restarts(limit, *launches, obstacle=None):
    """How many of the launches, each an exit code and the jobs' steps after it, are restarted."""
    budget, before = Budget(limit), Progress(1, True, {}, 1)
    for count, (code, steps) in enumerate(launches):
        budget.begin_launch(before)
        after = Progress(1, True, steps, 1)
        verdict = judge([Fault.of_worker(0, code, 0)], obstacle, before, after, budget)
        if not verdict.restart:
            return count
        budget.spent, before = verdict.spent, after
    return len(launches)


def test_progress_refills_the_budget():
    assert restarts(1, *[(KILLED, {"a": step}) for step in range(1, 10)]) == 9
    assert restarts(1, *[(RAISED, {"a": step**2}) for step in range(1, 10)]) == 9
    assert restarts(1, *[(KILLED, {"done": 99, "a": step}) for step in range(1, 10)]) == 9
    assert restarts(1, *[(KILLED, {f"loop-{step}": step}) for step in range(1, 10)]) == 9
    assert restarts(0, (KILLED, {"a": 5})) == 0


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param(lambda n: (KILLED, {"a": 5}), id="no new step"),
        pytest.param(lambda n: (KILLED, {"a": 5 - n % 2}), id="rolled back"),
        pytest.param(lambda n: (RAISED, {f"loop-{n}": 5}), id="the same steps in a new job"),
        pytest.param(lambda n: (RAISED, {"a": 5 * n + 5}), id="the same failure after more steps"),
    ],
)
def test_run_that_only_repeats_itself_runs_out_of_restarts(launch):
    assert restarts(3, *map(launch, range(10))) == 3


def test_obstacle_forbids_any_restart():
    assert restarts(3, (KILLED, {"a": 5}), obstacle="it would begin again") == 0


def test_failure_after_a_resize_spends_no_restart():
    before, after = Progress(1, True, {"a": 5}, 1), Progress(2, True, {"a": 5}, 2)
    verdict = judge([Fault.of_worker(0, RAISED, 0)], None, before, after, Budget(0))
    assert (verdict.restart, verdict.spent) == (True, 0)
