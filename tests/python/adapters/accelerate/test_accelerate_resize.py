"""A planned stop of the shards waits for the step, which a loop could not compute again."""

import threading

import pytest

import paramd
from loops import Loop, assert_close
from paramctl import Paramctl


@pytest.mark.parametrize(
    "backward_passes", [0, 1], ids=["in a forward pass", "in mid-accumulation"]
)
def test_a_resize_in_mid_step_changes_nothing(make, monkeypatch, backward_passes):
    plain = Loop.of(make.plain(gradient_accumulation_steps=2)).train().result()
    with paramd.LocalCluster(2) as cluster:
        monkeypatch.setenv("PARAMD_ADDRESS", cluster.address)
        ctl, loop = Paramctl(cluster), Loop.of(make(gradient_accumulation_steps=2))
        resizing, forwards = threading.Thread(target=ctl.text, args=("resize", "1")), []

        def resize_once(*_):
            forwards.append(1)
            if len(forwards) == 3 + backward_passes:
                resizing.start()
                while ctl.job(job.name)["phase"] != "stopping":
                    assert resizing.is_alive()

        job = loop.accelerator.job_of(loop.model)
        loop.model.register_forward_hook(resize_once)
        assert_close(loop.train().result(), plain)
        resizing.join()
        assert len(job.routes) == 1
        job.close()
