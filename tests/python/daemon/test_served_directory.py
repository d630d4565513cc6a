"""Shards that do not see the snapshot directory, and so use it through shard 0."""

import contextlib
import shutil

import grpc
import pytest
import torch

import paramd
from daemons import Daemon
from hand_cluster import HandCluster, take_step
from paramctl import Paramctl
from raw_grpc import Conversation, Schema, connect
from support import DEADLINE, adamw, assert_matches, train, trainer, wait_until, wide_mlp

SERVICE = "/paramd.v1.SnapshotDirectory"


class Nodes(contextlib.ExitStack):
    """Each daemon has a working directory of its own, so one path leads each to another place."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self.address, self.daemons = folder, "127.0.0.1:0", {}

    def start(self, shard, name):
        home = self._folder / name
        home.mkdir(exist_ok=True)
        words = [f"--shard-index={shard}", f"--node={name}", "--snapshot-every-seconds=0"]
        if shard == 0:
            words += [f"--listen={self.address}", "--snapshot-dir=/proc/self/cwd/snapshots"]
        else:
            words.append(f"--coordinator={self.address}")
        daemon = Daemon(home, *words, "--shards=2", prefix=["env", f"--chdir={home}"])
        self.daemons[shard] = self.enter_context(daemon)
        self.address = self.daemons[0].address

    def stop(self, shard):
        self.daemons[shard].process.terminate()
        assert self.daemons[shard].process.wait(DEADLINE) == 0


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path) as nodes:
        nodes.start(0, "a")
        nodes.start(1, "b")
        yield nodes


def partly_frozen():
    model = wide_mlp()
    model[2].weight.requires_grad_(False)
    return model


def test_a_job_is_saved_and_loaded_through_shard_0(attach, nodes, tmp_path):
    reference = partly_frozen()
    own = trainer(attach, reference, adamw, address=nodes.address)
    train(own.model, own.optimizer, 2)
    own.job.snapshot("two")
    train(own.model, own.optimizer, range(2, 4))
    own.job.restore("two")
    train(reference, adamw(reference), 3)
    take_step(own)
    assert_matches(own.job, reference)

    nodes.stop(1)
    nodes.start(1, "c")
    Paramctl(nodes).text("status", "--wait")
    assert_matches(own.job, reference)
    assert "through shard 0" in nodes.daemons[1].log()
    assert [each.parent.name for each in tmp_path.glob("*/snapshots")] == ["a"]
    for path in (tmp_path / "a/snapshots").rglob("*"):
        assert path.stat().st_mode & 0o077 == 0, path


def test_files_of_many_parts_arrive_whole(attach, nodes):
    torch.manual_seed(0)
    reference = torch.nn.Linear(3001, 3001)
    own = trainer(attach, reference, address=nodes.address)
    own.job.snapshot("first")
    own.model.load_state_dict({"weight": torch.zeros(3001, 3001), "bias": torch.zeros(3001)})
    own.job.restore("first")
    assert torch.equal(own.job.state_dict()["weight"], reference.weight)


def test_damaged_files_and_an_unmounted_volume_are_named(attach, nodes, tmp_path):
    own = trainer(attach, wide_mlp(), adamw, address=nodes.address)
    snapshots = tmp_path / "a/snapshots"
    for file in list(snapshots.rglob("*.safetensors")):
        content = file.read_bytes()
        for damaged in (content[:-1], content[:-1] + bytes([content[-1] ^ 1]), None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(paramd.Error, match=file.name):
                own.job.restore("auto-0")
        file.write_bytes(content)

    take_step(own)
    snapshots.rename(tmp_path / "away")
    with pytest.raises(paramd.Error, match="is gone"):
        own.job.snapshot("one")
    assert not list(tmp_path.glob("*/snapshots"))
    (tmp_path / "away").rename(snapshots)
    own.job.snapshot("one")


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_job_outlives_shard_0_and_its_disk(attach, nodes, tmp_path, ending):
    reference, ctl = partly_frozen(), Paramctl(nodes)
    own = trainer(attach, reference, adamw, address=nodes.address)
    train(own.model, own.optimizer, 3)
    wait_until(lambda: ctl.job(own.job.name)["survives"] == "NODE")
    getattr(nodes.daemons[0].process, ending)()
    nodes.daemons[0].process.wait(DEADLINE)
    shutil.rmtree(tmp_path / "a")
    nodes.start(0, "c")
    wait_until(lambda: (ctl.job(own.job.name) or {}).get("head") == "auto-3")
    own.job.restore("auto-3")  # It needs the frozen weights too.
    take_step(own)
    train(reference, adamw(reference), 4)
    assert_matches(own.job, reference)


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_shard_0s_old_disk_does_not_undo_later_steps(attach, nodes, ending):
    reference, ctl = partly_frozen(), Paramctl(nodes)
    own = trainer(attach, reference, adamw, address=nodes.address)
    for step, successor in enumerate("ca", 1):
        take_step(own)
        wait_until(lambda: ctl.job(own.job.name)["survives"] == "NODE")
        getattr(nodes.daemons[0].process, ending)()
        nodes.daemons[0].process.wait(DEADLINE)
        nodes.start(0, successor)
        head = f"auto-{step}"
        wait_until(lambda head=head: (ctl.job(own.job.name) or {}).get("head") == head)
    own.job.restore("auto-2")
    take_step(own)
    train(reference, adamw(reference), 3)
    assert_matches(own.job, reference)


def test_another_job_of_that_name_in_shard_0s_new_directory_is_left_alone(attach, nodes, tmp_path):
    other = wide_mlp()
    with Daemon(tmp_path / "c", f"--snapshot-dir={tmp_path / 'c/snapshots'}") as alone:
        trainer(attach, other, adamw, address=alone.address).job.close()
        alone.process.terminate()
        alone.process.wait(DEADLINE)
    shutil.rmtree(alone.data_dir)
    own, ctl = trainer(attach, wide_mlp(), adamw, address=nodes.address), Paramctl(nodes)
    take_step(own)
    wait_until(lambda: ctl.job(own.job.name)["survives"] == "NODE")
    own.job.close()
    nodes.stop(0)
    nodes.start(0, "c")
    ctl.text("status", "--wait")
    assert_matches(trainer(attach, other, adamw, address=nodes.address, resume=True).job, other)


def test_a_shard_that_sees_the_directory_uses_it_itself(tmp_path):
    with HandCluster(tmp_path, "ab", shares_snapshots=False) as cluster:
        assert "through shard 0" not in cluster.daemons[1].log()


def test_only_whole_new_tensor_files_are_written_and_only_those_are_read(tmp_path):
    with Daemon(tmp_path) as daemon, connect(daemon.address) as channel:
        schema, snapshots = Schema(channel), daemon.data_dir / "snapshots"

        def write(path, size, *parts):
            messages = [schema["FileWrite"](path=path, file_bytes=size)]
            messages += [schema["FileWrite"](data=part) for part in parts]
            call = channel.stream_unary(f"{SERVICE}/Write")
            call((each.SerializeToString() for each in messages), timeout=DEADLINE)

        def read(path, **span):
            stream = Conversation(channel, f"{SERVICE}/Read")
            stream.send(schema["FileRead"](path=path))
            stream.send(schema["FileRead"](**span))
            return b"".join(schema["FileContent"].FromString(x).data for x in stream.finish())

        def code_of(call, *args, **options):
            with pytest.raises(grpc.RpcError) as failure:
                call(*args, **options)
            return failure.value.code().name

        good = "jobs/j/files/a.safetensors"
        for path in (
            "",
            "../catalog/CURRENT",
            "jobs/j/HEAD",
            "jobs/j/snapshots/a.safetensors",
            "jobs/../files/a.safetensors",
            "jobs/j/files/../../../../a.safetensors",
            "/j/files/a.safetensors",
            str(snapshots / good),
        ):
            assert code_of(write, path, 1, b"x") == code_of(read, path) == "INVALID_ARGUMENT"
        assert code_of(write, "id", 1, b"x") == "INVALID_ARGUMENT"
        assert code_of(write, good, 3, b"xy") == "INVALID_ARGUMENT"
        assert code_of(write, good, 3, b"xy", b"zz") == "INVALID_ARGUMENT"
        assert not list(tmp_path.rglob("*.safetensors"))

        write(good, 3, b"xy", b"z")
        assert code_of(write, good, 1, b"x") == "ALREADY_EXISTS"
        assert read(good, offset=1, bytes=2) == b"yz"
        assert code_of(read, good, offset=1, bytes=2**63) == "DATA_LOSS"
