"""paramctl top in a real terminal. tests/cc/display tests its layout."""

import contextlib
import os
import re
import signal

import pytest
import torch

import paramd
from paramctl import run, the_error
from support import mlp, sgd, train
from terminal import Terminal

pytestmark = pytest.mark.usefixtures("registry")

BRAILLE = "[\u2801-\u28ff]"
COLOR = r"\x1b\[3[1-6]m"


@pytest.fixture
def terminal(registry, tmp_path_factory):
    with contextlib.closing(Terminal(tmp_path_factory.mktemp("tmux"))) as terminal:
        yield terminal


def test_it_follows_jobs_through_a_resize_a_restart_and_the_clusters_end(terminal, attach):
    with paramd.LocalCluster(1) as cluster:
        terminal.paramctl("top", environment="COLUMNS=80 LINES=24")
        terminal.expect("Waiting for a job")
        attach(mlp(), address=cluster.address, name="日本\x1b[2J\nx").close()
        model = mlp()
        optimizer = sgd(model)
        job = attach(model, optimizer, address=cluster.address, name="trained")
        train(model, optimizer, 5)
        (model(torch.ones(8)).sum() * torch.nan).backward()
        optimizer.step()
        screen = terminal.expect("training  step 6", "Gradient norm nan", "rank 0", "Survives")
        assert re.search(BRAILLE, screen)
        assert re.search(COLOR, terminal.text(with_escapes=True))
        assert r"日本\x1b[2J\x0ax" in screen
        job.close()

        terminal.press("Right")
        terminal.expect("idle  step 0")
        terminal.resize(14, 2)
        terminal.expect("日本\\x1b[2J\\…")
        terminal.resize(120, 40)
        terminal.press("Left")
        assert len(terminal.expect("steps 1 to 6", "q quit").splitlines()[-2]) == 120

        os.kill(cluster.pids[0], signal.SIGKILL)
        attach(
            model := mlp(),
            optimizer := sgd(model),
            address=cluster.address,
            name="trained",
            resume=True,
        )
        train(model, optimizer, 1)
        terminal.expect("steps 1 to 7")
    terminal.expect("These are the last figures.", "steps 1 to 7")
    terminal.press("q")
    terminal.expect("restored, status 0")
    assert not terminal.is_full_screen()


def test_a_plain_terminal_gets_ascii_without_color(terminal, cluster, attach, job_name):
    model = mlp()
    optimizer = sgd(model)
    attach(model, optimizer, name=f"{job_name}-é")
    train(model, optimizer, 3)
    words = ["top", f"{job_name}-é", "--address", cluster.address]
    terminal.paramctl(*words, environment="LC_ALL=C NO_COLOR=1 TERM=not-installed")
    assert terminal.expect(f"{job_name}-?", "steps 1 to 3", "*").isascii()
    assert not re.search(COLOR, terminal.text(with_escapes=True))
    terminal.press("C-c")
    terminal.expect("restored, status 0")
    assert not terminal.is_full_screen()


def test_mistakes_are_ordinary_errors(terminal, cluster, attach):
    assert "needs a terminal" in the_error(run("top", "--address", cluster.address))
    attach(mlp(), name="top-typo")
    terminal.paramctl("top", "top-tpyo", "--address", cluster.address)
    terminal.expect("did you mean 'top-typo'?", "restored, status 1")
    terminal.paramctl("top", "--address", cluster.address, environment="TERM=dumb")
    terminal.expect("$TERM is 'dumb'")
