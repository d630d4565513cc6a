"""Builds Accelerate's own Accelerator and paramd's alike, in this process."""

import accelerate
import pytest
from accelerate.state import AcceleratorState, GradientState

import paramd.accelerate


def forget_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def make(start_anew):
    """make(...) is paramd's, and make.plain(...) the reference. Each ends the one before it."""
    made = []

    def close_jobs():
        for accelerator in made:
            for job in filter(None, map(accelerator.job_of, accelerator._models)):
                job.close()

    def make(**options):
        forget_state()
        made.append(paramd.accelerate.Accelerator(cpu=True, **options))
        return made[-1]

    def plain(**options):
        forget_state()
        return accelerate.Accelerator(cpu=True, **options)

    def restart(*run):
        close_jobs()
        start_anew(*run)

    make.plain, make.restart = plain, restart
    yield make
    close_jobs()
    forget_state()
