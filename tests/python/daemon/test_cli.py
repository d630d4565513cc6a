"""paramctl against real daemons."""

from __future__ import annotations

import contextlib
import json
import os
import pty
import re
import resource
import select
import shutil
import signal
import socket
import subprocess
import termios
import uuid
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import paramd
from paramctl import PARAMCTL, Paramctl, run, the_error
from support import wait_until

INDEX = "model.safetensors.index.json"


class Model(nn.Module):
    """Has tied, frozen, integer and empty weights, buffers, and one weight that spans shards."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4001, 257)
        self.norm = nn.BatchNorm1d(257)
        self.frozen = nn.Linear(257, 257).requires_grad_(False)
        self.head = nn.Linear(257, 4001, bias=False)
        self.head.weight = self.embed.weight
        self.codes = nn.Parameter(torch.arange(3, dtype=torch.int8), requires_grad=False)
        self.empty = nn.Parameter(torch.empty(0, 2), requires_grad=False)

    def forward(self, tokens):
        return self.head(self.frozen(self.norm(self.embed(tokens))))


class Trainer:
    def __init__(self, cluster, name=None, **options):
        self.name = name or f"cli-{uuid.uuid4().hex[:8]}"
        self.model = Model()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.01)
        self.job = paramd.attach(
            self.model, self.optimizer, name=self.name, address=cluster.address, **options
        )

    def step(self, scale=1.0):
        (self.model(torch.arange(8)).float().square().mean() * scale).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.fixture
def new_trainer(cluster):
    trainers = []

    def new_trainer(*arguments, **options):
        trainers.append(Trainer(cluster, *arguments, **options))
        return trainers[-1]

    yield new_trainer
    for trainer in trainers:
        trainer.job.close()
        run("--address", cluster.address, "job", "delete", "--", trainer.name)


@pytest.fixture
def trainer(new_trainer):
    trainer = new_trainer()
    trainer.step()
    return trainer


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def read_export(folder):
    if not (folder / INDEX).exists():
        return load_file(folder / "model.safetensors")
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    files = {name: load_file(folder / name) for name in set(weight_map.values())}
    assert sum(map(len, files.values())) == len(weight_map)
    return {key: files[name][key] for key, name in weight_map.items()}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def snapshot_files(ctl, job, snapshot):
    """The paths of the manifest and its files, found as docs/snapshots.md describes."""
    folder = Path(ctl.json("status")["snapshot_dir"]) / "jobs" / job
    manifest = folder / "snapshots" / f"{snapshot}.json"
    files = json.loads(manifest.read_text())["content"]["files"]
    return manifest, [folder / "files" / file["name"] for file in files]


@contextlib.contextmanager
def paused_export(ctl, job, folder):
    """An export that is stuck at its first progress bar until the block ends."""
    screen, terminal = pty.openpty()
    termios.tcflow(terminal, termios.TCOOFF)
    command = [PARAMCTL, "--address", ctl.address, "export", job, folder]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal)
    try:
        wait_until(lambda: list(folder.glob(".*/model.safetensors")))
        yield process
        termios.tcflow(terminal, termios.TCOON)
        process.wait(30)
        process.shown = os.read(screen, 65536) if select.select([screen], [], [], 1)[0] else b""
    finally:
        process.kill()
        process.wait()
        os.close(screen)
        os.close(terminal)


class TestCommandLine:
    def test_version_is_the_packages(self):
        assert run("--version").stdout == f"paramctl {paramd.__version__}\n"

    @pytest.mark.parametrize(
        ("command", "mention"),
        [
            ("", "snapshot"),
            ("status", "--address"),
            ("job", "history"),
            ("job delete", "all its snapshots"),
            ("snapshot", "verify"),
            ("snapshot restore", "--weights-only"),
            ("export", "--max-file-size"),
        ],
    )
    def test_help_works_at_every_level(self, command, mention):
        result = run(*command.split(), "--help")
        assert result.returncode == 0
        assert f"Usage: paramctl {command}" in result.stdout
        assert mention in result.stdout

    @pytest.mark.parametrize(
        ("words", "reason"),
        [
            ([], "a command is required"),
            (["job"], "see 'paramctl job --help'"),
            (["stauts"], "no command 'stauts'; did you mean 'status'?"),
            (["history", "run"], "did you mean 'job history'?"),
            (["snapshot", "restor", "run"], "did you mean 'restore'?"),
            (["status", "--wacth"], "no option '--wacth'; did you mean '--watch'?"),
            (["job", "list", "zzz"], "see 'paramctl job list --help'"),
            (["snapshot", "delete", "run"], "NAME is required"),
            (["snapshot", "restore", "run", ""], "it is empty"),
            (["export", "run", "out", "--dtype", "int8"], "not 'int8'"),
            (["export", "run", "out", "--max-file-size", "-1"], "--max-file-size"),
            (["export", "run", "out", "--max-file-size", "0"], "--max-file-size"),
            (["status", "--timeout", "nan"], "--timeout"),
        ],
    )
    def test_bad_usage_is_one_line(self, ctl, words, reason):
        assert reason in the_error(run("--address", ctl.address, *words), status=2)

    def test_option_works_anywhere_and_beats_the_environment(self, ctl):
        result = run("status", "--json", env={**os.environ, "PARAMD_ADDRESS": ctl.address})
        assert json.loads(result.stdout)["ready"]
        words = ["job", "--address", ctl.address, "list", "--json"]
        assert "jobs" in json.loads(run(*words, env={**os.environ, "PARAMD_ADDRESS": ":"}).stdout)

    def test_unreachable_cluster_is_named(self):
        with socket.socket() as unanswered:
            unanswered.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{unanswered.getsockname()[1]}"
            assert address in the_error(run("--address", address, "--timeout", "0.3", "status"))

    @pytest.mark.parametrize(
        "command", ["job history", "job delete", "snapshot create", "snapshot restore"]
    )
    def test_missing_job_is_named(self, ctl, command):
        assert "'no-such-job'" in ctl.error(*command.split(), "no-such-job")

    def test_name_that_is_not_utf8_is_refused(self, ctl):
        assert "not UTF-8" in ctl.error("job", "history", os.fsdecode(b"\xff"))

    @pytest.mark.parametrize("name", ["status", "list", "--json", "../up", "日本語"])
    def test_odd_names_are_only_names(self, ctl, new_trainer, tmp_path, name):
        new_trainer(name)
        escape = ["--"] if name.startswith("-") else []
        assert ctl.json("snapshot", "create", *escape, name, name)["name"] == name
        assert ctl.json("snapshot", "list", *escape, name)["head"] == name
        assert ctl.json("export", *escape, name, tmp_path)["files"] == ["model.safetensors"]

    def test_names_cannot_drive_the_terminal(self, ctl, new_trainer):
        name = "evil\x1b[2J\nname"
        new_trainer(name)
        shown = ctl.text("status") + ctl.text("snapshot", "create", name, name)
        assert "\x1b" not in shown
        assert r"evil\x1b[2J\x0aname" in shown
        assert ctl.job(name) is not None


class TestStatusAndJobs:
    def test_json_has_every_field_and_real_numbers(self, ctl, new_trainer):
        trainer = new_trainer(transport="grpc")
        job = ctl.job(trainer.name)
        assert (job["step"], job["last"], job["snapshot_error"]) == (0, None, "")
        trainer.step()
        job = ctl.job(trainer.name)
        last = {"step": 1, "grad_norm": trainer.job.last.grad_norm, "skipped": False, "items": 1}
        assert job["last"].items() >= (last | {"lr": 0.01, "loss": None}).items()
        assert job["elements"] == sum(weight.numel() for weight in trainer.model.parameters())
        assert job["trainers"][0]["rank"] == 0
        assert {route["transport"] for route in job["trainers"][0]["routes"]} == {"grpc"}

    def test_status_shows_shards_jobs_and_trainers_in_columns(self, ctl, new_trainer):
        trainer = new_trainer(transport="grpc")
        trainer.step()
        lines = ctl.text("status").splitlines()
        for shard in ctl.json("status")["shards"]:
            assert [str(shard["index"]), "up", shard["address"]] in [x.split()[:3] for x in lines]
        heading = next(line for line in lines if line.startswith("TRAINER"))
        row = next(line for line in lines if trainer.name in line and "0 of 1" in line)
        assert row.index("grpc") == heading.index("TRANSPORT")

    def test_reports_show_the_figures_that_are_known(self, ctl, new_trainer):
        trainer = new_trainer()
        trainer.step()
        heading = ctl.text("job", "history", trainer.name).splitlines()[0]
        assert "LOSS" not in heading and "LR" in heading
        for _ in range(3):
            trainer.job.add_loss(2.5)
            trainer.step()
        history = ctl.text("job", "history", trainer.name)
        assert re.search(r"^ +4 +2\.5 +\S+ +0\.01 +[\d.]+ [mu]?s ", history, re.MULTILINE)
        status = ctl.text("status")
        assert re.search(rf"^{trainer.name} +2\.5 +\S+ +0\.01 +[\d.]+ [mu]?s", status, re.MULTILINE)
        times = status.partition(f"Where a step of job '{trainer.name}' goes:\n")[2].splitlines()
        assert times[0].split()[3:] == ["COMPUTING", "WEIGHTS", "GRADIENTS", "OTHERS", "UPDATE"]
        assert sum(map(int, re.findall(r"(\d+)%", times[1]))) == pytest.approx(100, abs=3)

    def test_status_says_whom_a_step_waits_for(self, ctl, new_trainer):
        trainer = new_trainer(world_size=2, timeout=2)
        with pytest.raises(paramd.Error):
            trainer.step()
        detail = ctl.job(trainer.name)["detail"]
        assert "rank 1" in detail
        assert f"{trainer.name}: {detail[:10]}" in ctl.text("status")

    def test_history_shows_a_skipped_step(self, ctl, trainer):
        trainer.step(scale=float("nan"))
        first, second = ctl.json("job", "history", trainer.name)["steps"]
        assert (first["step"], first["skipped"]) == (1, False)
        assert second.items() >= {"step": 2, "grad_norm": None, "skipped": True, "items": 1}.items()
        assert "(skipped)" in ctl.text("job", "history", trainer.name).splitlines()[2]

    def test_delete_needs_the_trainers_gone_and_takes_the_snapshots(self, ctl, trainer):
        ctl.text("snapshot", "create", trainer.name, "a")
        manifest, files = snapshot_files(ctl, trainer.name, "a")
        assert str(os.getpid()) in ctl.error("job", "delete", trainer.name)
        trainer.job.close()
        assert ctl.json("job", "delete", trainer.name) == {"deleted": trainer.name}
        assert ctl.job(trainer.name) is None
        assert not any(path.exists() for path in [manifest, *files])


class TestSnapshots:
    def test_create_list_verify_restore_delete(self, ctl, trainer):
        saved = trainer.job.state_dict()
        first = ctl.json("snapshot", "create", trainer.name)
        assert (first["name"], first["step"]) == ("step-1", 1)
        trainer.step()
        second = ctl.json("snapshot", "create", trainer.name, "later")
        listed = ctl.json("snapshot", "list", trainer.name)
        initial = listed["snapshots"][0]
        assert (initial["name"], initial["step"], initial["automatic"]) == ("auto-0", 0, True)
        assert listed == {"snapshots": [initial, first, second], "head": "later"}
        assert ctl.text("snapshot", "list", trainer.name).splitlines()[3].endswith("head")
        assert ctl.json("snapshot", "verify", trainer.name) == second
        assert "head" in ctl.error("snapshot", "delete", trainer.name, "later")

        assert ctl.json("snapshot", "restore", trainer.name, "step-1") == first
        assert_same(trainer.job.state_dict(), saved)
        ctl.text("snapshot", "delete", trainer.name, "later")
        assert ctl.json("snapshot", "list", trainer.name)["snapshots"] == [initial, first]

    def test_name_is_reused_only_while_nothing_has_changed(self, ctl, trainer):
        first = ctl.json("snapshot", "create", trainer.name, "a")
        assert ctl.json("snapshot", "create", trainer.name, "a") == first
        trainer.step()
        assert "'a'" in ctl.error("snapshot", "create", trainer.name, "a")

    def test_background_snapshot_becomes_the_head(self, ctl, trainer):
        assert "Started" in ctl.text("snapshot", "create", trainer.name, "a", "--background")
        wait_until(lambda: ctl.job(trainer.name)["head"] == "a")

    def test_weights_only_restore_keeps_the_step(self, ctl, trainer):
        saved = trainer.job.state_dict()
        ctl.text("snapshot", "create", trainer.name, "a")
        trainer.step()
        ctl.text("snapshot", "restore", trainer.name, "a", "--weights-only")
        assert_same(trainer.job.state_dict(), saved)
        assert ctl.job(trainer.name)["step"] == 2

    def test_safetensors_library_rebuilds_the_weights_from_the_files(self, ctl, trainer):
        ctl.text("snapshot", "create", trainer.name, "a")
        pieces = {}
        for path in snapshot_files(ctl, trainer.name, "a")[1]:
            for key, values in load_file(path).items():
                kind, number, name = key.split("/", 2)
                pieces.setdefault((kind, name), {})[int(number)] = values.flatten()
        expected = trainer.job.state_dict()
        del expected["head.weight"], expected["empty"]
        for name, values in expected.items():
            parts = pieces.get(("master", name)) or pieces["buffer", name]
            assert torch.equal(torch.cat([parts[at] for at in sorted(parts)]), values.flatten())
        assert ("second_moment", "embed.weight") in pieces

    def test_frozen_weights_are_stored_once(self, ctl, trainer):
        ctl.text("snapshot", "create", trainer.name, "a")
        trainer.step()
        ctl.text("snapshot", "create", trainer.name, "b")
        first, second = (set(snapshot_files(ctl, trainer.name, name)[1]) for name in "ab")
        shared = {key for path in first & second for key in load_file(path)}
        assert "master/0/frozen.weight" in shared

    @pytest.mark.parametrize("damage", ["flip", "truncate", "remove", "manifest", "newer"])
    def test_damage_is_refused_by_file_name_and_changes_nothing(self, ctl, trainer, damage):
        ctl.text("snapshot", "create", trainer.name, "a")
        manifest, files = snapshot_files(ctl, trainer.name, "a")
        path = max(files, key=lambda file: file.stat().st_size)
        data = bytearray(path.read_bytes())
        if damage == "flip":
            data[len(data) // 2] ^= 1
            path.write_bytes(data)
        elif damage == "truncate":
            path.write_bytes(data[:-1])
        elif damage == "remove":
            path.unlink()
        else:
            path = manifest
            field = '"step":"' if damage == "manifest" else '"format": '
            path.write_text(path.read_text().replace(field, f"{field}9"))
        trainer.step()
        before = trainer.job.state_dict()
        for command in ("verify", "restore"):
            assert path.name in ctl.error("snapshot", command, trainer.name, "a")
        assert_same(trainer.job.state_dict(), before)
        trainer.step()
        assert trainer.job.step == 3

    def test_copied_job_with_a_damaged_head_waits_for_a_restore(self, ctl, trainer, tmp_path):
        ctl.text("snapshot", "create", trainer.name, "a")
        saved = trainer.job.state_dict()
        trainer.step()
        ctl.text("snapshot", "create", trainer.name, "b")
        copy = tmp_path / "snapshots" / "jobs" / trainer.name
        shutil.copytree(snapshot_files(ctl, trainer.name, "a")[0].parents[1], copy)
        (copy / "HEAD").write_text("")
        with paramd.LocalCluster(3, tmp_path) as cluster:
            other = Paramctl(cluster)
            assert "HEAD is damaged" in other.job(trainer.name)["detail"]
            other.text("snapshot", "restore", trainer.name, "a")
            other.text("export", trainer.name, tmp_path / "out")
        assert_same(read_export(tmp_path / "out"), saved)


class TestExport:
    def test_export_equals_the_state_dict(self, ctl, trainer, tmp_path):
        folder = tmp_path / "new" / "folder"
        expected = trainer.job.state_dict()
        assert ctl.json("export", trainer.name, folder) == {
            "directory": str(folder),
            "snapshot": None,
            "step": 1,
            "bytes": sum(values.nbytes for values in expected.values()),
            "files": ["model.safetensors"],
            "notes": [],
        }
        assert os.listdir(folder) == ["model.safetensors"]
        assert_same(read_export(folder), expected)
        with safe_open(folder / "model.safetensors", "pt") as file:
            assert file.metadata() == {"format": "pt"}

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
    def test_dtype_is_rounded_once_from_the_masters(self, ctl, new_trainer, tmp_path, dtype):
        trainer = new_trainer(dtype=torch.bfloat16)
        expected = trainer.job.state_dict(masters=True)
        assert not torch.equal(expected["embed.weight"], expected["embed.weight"].bfloat16())
        for name, weight in trainer.model.named_parameters(remove_duplicate=False):
            if weight.is_floating_point():
                expected[name] = expected[name].to(getattr(torch, dtype))
        ctl.text("export", trainer.name, tmp_path, "--dtype", dtype)
        assert_same(read_export(tmp_path), expected)

    def test_each_layout_replaces_the_last_and_spares_other_files(self, ctl, trainer, tmp_path):
        others = {"notes.txt", "model_ema.safetensors"}
        for name in others:
            (tmp_path / name).write_text("kept")
        for size, count in [("5GB", 1), ("1MB", 5), ("1MB", 5), ("5MB", 3), ("5GB", 1)]:
            trainer.step()
            result = ctl.json("export", trainer.name, tmp_path, "--max-file-size", size)
            assert len(result["files"]) == count
            assert set(os.listdir(tmp_path)) == others | set(result["files"])
            assert_same(read_export(tmp_path), trainer.job.state_dict())
            if count > 1:
                index = json.loads((tmp_path / INDEX).read_text())
                assert index["metadata"]["total_size"] == result["bytes"]

    def test_transformers_loads_a_split_export_in_its_dtype(self, cluster, ctl, tmp_path):
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2)
        model = GPT2LMHeadModel(config)
        expected = {key: values.bfloat16() for key, values in model.state_dict().items()}
        with paramd.attach(model, name="cli-gpt2", address=cluster.address):
            ctl.text("export", "cli-gpt2", tmp_path, "--dtype", "bf16", "--max-file-size", "3KB")
        ctl.text("job", "delete", "cli-gpt2")
        assert "lm_head.weight" not in read_export(tmp_path)
        assert_same(GPT2LMHeadModel.from_pretrained(tmp_path, dtype="auto").state_dict(), expected)

    @pytest.mark.parametrize("name", ["norm.bias", "frozen.bias"])
    def test_overflow_names_the_tensor_and_keeps_the_old_export(self, ctl, trainer, tmp_path, name):
        ctl.text("export", trainer.name, tmp_path, "--max-file-size", "1MB")
        before = contents(tmp_path)
        trainer.job.load_state_dict({name: torch.full([257], -70000.0)}, strict=False)
        error = ctl.error("export", trainer.name, tmp_path, "--dtype=fp16", "--max-file-size=1MB")
        assert f"'{name}' holds -70000, which overflows in float16" in error
        assert contents(tmp_path) == before

    def test_infinite_value_is_no_overflow(self, ctl, trainer, tmp_path):
        trainer.job.load_state_dict({"frozen.bias": torch.full([257], -torch.inf)}, strict=False)
        ctl.text("export", trainer.name, tmp_path, "--dtype", "float16")
        assert read_export(tmp_path)["frozen.bias"].isneginf().all()

    def test_full_disk_keeps_the_old_export(self, ctl, trainer, tmp_path):
        ctl.text("export", trainer.name, tmp_path)
        before = contents(tmp_path)
        trainer.step()

        def limit_file_size():
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

        error = ctl.error("export", trainer.name, tmp_path, preexec_fn=limit_file_size)
        assert "model.safetensors: File too large" in error
        assert contents(tmp_path) == before

    def test_paths_in_the_way_are_named(self, ctl, trainer, tmp_path):
        (tmp_path / "file").touch()
        assert "file is not a directory" in ctl.error("export", trainer.name, tmp_path / "file")
        (tmp_path / "model.safetensors").mkdir()
        assert "model.safetensors is in the way" in ctl.error("export", trainer.name, tmp_path)

    def test_ctrl_c_keeps_the_old_export_and_frees_the_job(self, ctl, trainer, tmp_path):
        ctl.text("export", trainer.name, tmp_path)
        before = contents(tmp_path)
        trainer.step()
        with paused_export(ctl, trainer.name, tmp_path) as process:
            process.send_signal(signal.SIGINT)
        assert process.returncode == -signal.SIGINT
        assert b"paramctl: interrupted" in process.shown
        assert contents(tmp_path) == before
        trainer.step()

    def test_next_export_clears_up_after_a_killed_one(self, ctl, trainer, tmp_path):
        with paused_export(ctl, trainer.name, tmp_path) as process:
            process.kill()
        ctl.text("export", trainer.name, tmp_path)
        assert os.listdir(tmp_path) == ["model.safetensors"]

    def test_overlapping_exports_leave_the_last_one_whole(
        self, ctl, new_trainer, trainer, tmp_path
    ):
        other = new_trainer()
        with paused_export(ctl, trainer.name, tmp_path) as process:
            ctl.text("export", other.name, tmp_path, "--max-file-size", "1MB")
            assert_same(read_export(tmp_path), other.job.state_dict())
        assert process.returncode == 0
        assert b"100%" in process.shown
        assert os.listdir(tmp_path) == ["model.safetensors"]
        assert_same(read_export(tmp_path), trainer.job.state_dict())

    def test_ranks_may_export_together(self, ctl, trainer, tmp_path):
        words = ["--address", ctl.address, "export", trainer.name, tmp_path, "--max-file-size=1MB"]
        processes = [subprocess.Popen([PARAMCTL, *words]) for _ in range(3)]
        assert [process.wait(60) for process in processes] == [0, 0, 0]
        assert not list(tmp_path.glob(".*"))
        assert_same(read_export(tmp_path), trainer.job.state_dict())


def test_a_series_keeps_its_newest_snapshots_and_spares_all_others(attach, ctl, job_name):
    attach(torch.nn.Linear(2, 2))
    ctl.text("snapshot", "create", job_name, "nightly-best")
    ctl.text("snapshot", "create", job_name, "nightly-2", "--keep=1")
    others = ctl.snapshots(job_name)
    made = [ctl.json("snapshot", "create", job_name, "nightly", "--keep=2") for _ in range(4)]
    assert ctl.snapshots(job_name) == others + [each["name"] for each in made[2:]]
    assert "requires NAME" in the_error(run("snapshot", "create", job_name, "--keep=2"), 2)
