"""paramctl export of snapshots, with a cluster and without."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import language_models as lm
import paramd
from exported import assert_pipeline_is, contents, pretrained
from paramctl import Paramctl, run, the_error
from support import adamw, assert_equal, batch_norm_net, mlp, train, trainer

DATA = Path(__file__).parents[2] / "data"


def export(*words, **options):
    result = run("--json", "export", *words, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_stopped_runs_model_loads_with_pipeline_and_outlives_a_resize(tmp_path):
    model, data = pretrained(tmp_path / "base"), tmp_path / "data"
    optimizer = adamw(model)
    with paramd.LocalCluster(2, data) as cluster:
        with paramd.attach(model, optimizer, name="run-0123abcd", address=cluster.address) as job:
            lm.train(model, optimizer, 2)
            job.export(tmp_path / "live")
            assert_pipeline_is(tmp_path / "live", model)
        shutil.rmtree(tmp_path / "base")

    result = export("run", tmp_path / "stored", "--snapshot-dir", data)
    assert (result["snapshot"], result["step"]) == ("auto-2", 2)
    with paramd.LocalCluster(1, data) as cluster:
        Paramctl(cluster).text("export", "run-0123abcd", tmp_path / "later")
    for folder in ("stored", "later"):
        assert contents(tmp_path / folder) == contents(tmp_path / "live")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_snapshot_gives_the_files_that_the_live_job_gave(attach, ctl, tmp_path, dtype):
    network = batch_norm_net()
    network[2].weight.requires_grad_(False)
    network.split = torch.nn.Parameter(torch.randn(600, 1001))
    network.tied = network.split
    network.empty = torch.nn.Parameter(torch.empty(0))
    model, optimizer, job, _ = trainer(attach, network, adamw, dtype=dtype)
    train(model, optimizer, 2)
    choices = [[], ["--dtype=bf16", "--max-file-size=100"]]
    for number, options in enumerate(choices):
        ctl.text("export", job.name, tmp_path / f"live-{number}", *options)
    job.snapshot("whole")
    job.snapshot("weights", weights_only=True)
    train(model, optimizer, 1)
    for number, name in enumerate(["whole", "weights"]):
        words = ["export", job.name, tmp_path / name, "--snapshot", name, *choices[number]]
        assert f"Exported snapshot '{name}' of job '{job.name}'" in ctl.text(*words)
        assert contents(tmp_path / name) == contents(tmp_path / f"live-{number}")


def test_exporting_a_snapshot_never_holds_the_job(attach, ctl, tmp_path):
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 1)
    job.snapshot("one")

    def held_seconds():
        phases = ctl.job(job.name)["totals"]["phases"]
        return sum(each["seconds"] for each in phases if each["phase"] == "held")

    before = held_seconds()
    assert ctl.json("export", job.name, tmp_path, "--snapshot=one")["step"] == 1
    assert held_seconds() == before


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
@pytest.mark.parametrize(("snapshot", "step"), [(None, 4), ("Before decay", 2), ("weights", 3)])
def test_released_formats(tmp_path, folder, snapshot, step):
    chosen = ["--snapshot", snapshot] if snapshot else []
    result = export("Run/1.0", tmp_path, "--snapshot-dir", DATA / folder / "snapshots", *chosen)
    assert (result["step"], result["files"]) == (step, ["config.json", "model.safetensors"])
    assert "has no tokenizer" in result["notes"][0]
    tensors = lm.saved_tensors(tmp_path)
    assert "head.weight" not in tensors
    assert tensors["embed.weight"].dtype is torch.bfloat16
    assert tensors["norm.num_batches_tracked"].item() == 100 + step
    assert_equal(tensors["base.weight"], (torch.arange(1, 7) / 8).view(2, 3).half())


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(DATA / "format-1/snapshots", tmp_path / "stored"))


def test_copies_and_checkpoints_are_given_by_their_paths(stored, tmp_path):
    def checkpoint(path, name="weights"):
        (tmp_path / path).mkdir(parents=True)
        words = ["Run/1.0", name, tmp_path / path / "paramd", "--snapshot-dir", stored]
        assert run("snapshot", "copy", *words).returncode == 0

    checkpoint("out/a")
    checkpoint("out/b", "Before decay")
    checkpoint("last.ckpt.paramd/3-abcd")
    (tmp_path / "last.ckpt").touch()
    assert "give one of './out/a', './out/b'" in the_error(
        run("export", "./out", "x", cwd=tmp_path)
    )
    (tmp_path / "out/latest").write_text("b")
    for path, step in {"out/a/paramd": 3, "out/a": 3, "out/": 2, "./last.ckpt": 3}.items():
        assert export(path, "model", cwd=tmp_path)["step"] == step
    assert export("Run/1.0", "model", "--snapshot-dir=out/a", cwd=tmp_path)["step"] == 3
    error = the_error(run("export", "out/a", "model", "--snapshot=other", cwd=tmp_path))
    assert "holds only snapshot 'weights' of job 'Run/1.0'" in error
    shutil.rmtree(tmp_path / "out/a/paramd")
    (tmp_path / "out/a/paramd.json").touch()
    assert "has no copy" in the_error(run("export", "out/a", "model", cwd=tmp_path))
    error = the_error(run("export", "./uot", "model", cwd=tmp_path))
    assert "./uot does not exist; nor was a running job of that name found" in error


def test_a_job_that_is_named_after_its_folder_comes_before_the_checkpoints_there(attach, tmp_path):
    with paramd.LocalCluster(1) as cluster:
        model, optimizer, job, _ = trainer(attach, mlp(), name="./results", address=cluster.address)
        job.snapshot("start")
        copy = tmp_path / "results/checkpoint-0/paramd"
        copy.parent.mkdir(parents=True)
        Paramctl(cluster).text("snapshot", "copy", job.name, "start", copy)
        train(model, optimizer, 2)
        for source, step in {"./results": 2, "./results/": 0}.items():
            result = export(source, "model", "--address", cluster.address, cwd=tmp_path)
            assert result["step"] == step
        job.close()


def test_a_copy_is_found_by_the_runs_name_in_its_data_directory(attach, tmp_path):
    with paramd.LocalCluster(1, tmp_path / "data") as cluster:
        job = trainer(attach, mlp(), name="run-0123abcd", address=cluster.address).job
        job.snapshot("start")
        job.close()
    words = ["snapshot", "copy", "run", "start", "copy", "--snapshot-dir"]
    assert "has no snapshot directory" in the_error(run(*words, ".", cwd=tmp_path))
    assert "'run-0123abcd'" in run(*words, "data", cwd=tmp_path).stdout
    assert export("./copy", "model", cwd=tmp_path)["snapshot"] == "start"
    assert "is a portable snapshot" in the_error(run(*words, "copy", cwd=tmp_path))
    assert "as --snapshot-dir" in the_error(run("export", "./data", "model", cwd=tmp_path))


def test_what_is_not_there_is_named_with_the_choices(stored, tmp_path):
    def error(job, folder, *words):
        return the_error(run("export", job, tmp_path / "out", "--snapshot-dir", folder, *words))

    assert "has no job 'other'; it has 'Run/1.0'" in error("other", stored)
    assert "'Before decay', 'auto-0'" in error("Run/1.0", stored, "--snapshot=none")
    assert "does not exist" in error("Run/1.0", tmp_path / "none")
    assert "holds no snapshot" in error("Run/1.0", tmp_path)
    next(stored.glob("jobs/*/HEAD")).write_text("x")
    assert "--snapshot can choose" in error("Run/1.0", stored)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("harm", ["flip", "truncate", "remove"])
def test_a_damaged_file_is_named_and_the_earlier_export_stays(stored, tmp_path, harm):
    words = ["Run/1.0", tmp_path / "out", "--snapshot-dir", stored]
    export(*words, "--snapshot=weights")
    earlier = contents(tmp_path / "out")
    manifest = json.loads(next(stored.glob("jobs/*/snapshots/auto-4.json")).read_text())
    name = next(x["name"] for x in manifest["content"]["files"] if x["content"] == "TRAINABLE")
    (file,) = stored.glob(f"jobs/*/files/{name}")
    data = file.read_bytes()
    file.unlink()
    if harm != "remove":
        file.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if harm == "flip" else b""))
    assert name in the_error(run("export", *words))
    assert contents(tmp_path / "out") == earlier
