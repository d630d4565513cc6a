"""Certificates and tokens that change under running daemons."""

import secrets
import shutil
import signal
from pathlib import Path

import grpc
import pytest

from certificates import Authority
from daemons import Daemon
from faults import restart_shards
from paramctl import Paramctl
from raw_grpc import Conversation, connect
from secured import Code, bearer, code_of, connect_with, secured_cluster, status_code
from support import assert_matches, mlp, sgd, train, trainer, wait_until


def test_everything_rotates_under_a_running_job(attach, tmp_path):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    reference = mlp()
    with secured_cluster(old, "--mutual-tls") as cluster:
        options = {"address": cluster.address, "credentials": old.client}
        model, optimizer, job, _ = trainer(attach, reference, **options)
        train(model, optimizer, 1)
        old_token, stale = old.token, shutil.copytree(old.client, tmp_path / "stale")
        shutil.copytree(new.directory, old.directory, dirs_exist_ok=True)

        with connect_with(cluster.address, new.client) as channel:
            assert status_code(channel, new.token) == Code.OK
            assert status_code(channel, old_token) == Code.UNAUTHENTICATED
        (stale / "ca.crt").write_bytes(new.ca)
        with connect_with(cluster.address, stale) as channel:
            assert status_code(channel, new.token) == Code.UNAVAILABLE
        train(model, optimizer, range(1, 2))
        job.snapshot("on the old connection")
        for shard in (0, 1):  # The other shard, and the trainer, come back with the new files.
            restart_shards(cluster, [shard], signal.SIGTERM)
        train(model, optimizer, range(2, 3))
        train(reference, sgd(reference), 3)
        assert_matches(job, reference)
        job.close()

        logs = "".join(log.read_text() for log in cluster.data_dir.glob("*.log"))
        assert "reloaded the certificates" in logs
        commands = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in cluster.pids)
        key = (new.server / "tls.key").read_text().splitlines()[1]
        assert not [each for each in (old_token, new.token, key) if each in logs + commands]


def test_bad_files_in_a_rotation_leave_the_good_ones_in_force(tmp_path):
    authority = Authority(tmp_path)
    with Daemon(tmp_path, *authority.daemon_args()) as daemon:
        shutil.copy(authority.client / "tls.key", authority.server)
        (authority.server / "tokens").write_text("")
        with connect_with(daemon.address, authority.client) as channel:
            assert status_code(channel, authority.token) == Code.OK
            assert status_code(channel, "") == Code.UNAUTHENTICATED
        wait_until(lambda: daemon.log().count("keeping the old") >= 2)
        assert daemon.log().count("keeping the old certificates") == 1
        assert daemon.log().count("keeping the old tokens") == 1
        # A token that stays out of its file is gone, though the file is still bad.
        with connect_with(daemon.address, authority.client) as channel:
            wait_until(lambda: status_code(channel, authority.token) == Code.UNAUTHENTICATED)


def test_a_shard_rejoins_with_its_last_good_files(tmp_path):
    authority = Authority(tmp_path / "first")
    own = shutil.copytree(authority.server, tmp_path / "own")
    args = [arg.replace(str(authority.server), str(own)) for arg in authority.daemon_args()]
    with (
        secured_cluster(authority, "--mutual-tls", shards=1) as cluster,
        Daemon(tmp_path, *args, "--shard-index=1", "--coordinator", cluster.address),
    ):
        (own / "tls.key").unlink()
        (own / "tokens").unlink()
        restart_shards(cluster, [0], signal.SIGTERM)
        ask = ["--credentials", authority.reader, "status"]
        wait_until(lambda: len(Paramctl(cluster).json(*ask)["shards"]) == 2)


def test_each_token_file_is_revoked_whatever_the_state_of_the_other(tmp_path):
    authority, new = Authority(tmp_path), secrets.token_hex(16)
    writers, readers = authority.server / "tokens", authority.server / "read-only-tokens"
    with Daemon(tmp_path, *authority.token_args()) as daemon, connect(daemon.address) as channel:
        readers.write_text("a typo")
        writers.write_text(new)
        assert status_code(channel, authority.token) == Code.UNAUTHENTICATED
        assert status_code(channel, authority.read_only_token) == Code.OK
        readers.unlink()
        assert status_code(channel, authority.read_only_token) == Code.UNAUTHENTICATED
        readers.write_text(new)
        resize = code_of(channel, "/paramd.v1.Coordinator/Resize", bearer(new))
        assert resize == Code.PERMISSION_DENIED


def open_streams(channel, token):
    """Opens a stream to each service that has streams, and sends nothing."""
    paths = ["/paramd.v1.Coordinator/Session", "/paramd.v1.Shard/Exchange"]
    streams = [Conversation(channel, path, bearer(token)).incoming for path in paths]
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", 60, bearer(token))
    next(watch)
    return [*streams, watch]


def test_a_removed_tokens_streams_end_and_those_who_rotated_go_on(attach, tmp_path, caplog):
    authority, reference = Authority(tmp_path), mlp()
    with (
        secured_cluster(authority) as cluster,
        connect_with(cluster.address, authority.client) as channel,
    ):
        options = {"address": cluster.address, "credentials": authority.client}
        model, optimizer, job, _ = trainer(attach, reference, **options)
        train(model, optimizer, 1)
        removed = open_streams(channel, authority.token)
        kept = open_streams(channel, authority.read_only_token)
        new = secrets.token_hex(16)
        (authority.server / "tokens").write_text(new)
        (authority.client / "token").write_text(new)
        for stream in removed:
            with pytest.raises(grpc.RpcError, match="the token was removed"):
                list(stream)
        train(model, optimizer, range(1, 2))
        train(reference, sgd(reference), 2)
        assert_matches(job, reference)
        assert all(stream.is_active() for stream in kept)
        assert Paramctl(cluster).json("--credentials", authority.reader, "status")["epoch"] == 1
        assert "rejoining" not in caplog.text
        job.close()


def test_a_shard_whose_token_is_removed_is_cut_off_once_the_jobs_are_saved(attach, tmp_path):
    def tokens(name, *values):
        (tmp_path / name).write_text("\n".join(values))
        return f"--token-file={tmp_path / name}"

    kept, removed = secrets.token_hex(16), secrets.token_hex(16)
    tokens("token", kept)
    with Daemon(tmp_path / "0", tokens("first", kept, removed), "--shards=2") as first:
        joining = ["--shard-index=1", "--coordinator", first.address]
        with Daemon(tmp_path / "1", tokens("second", removed, kept), *joining) as second:
            options = {"address": first.address, "credentials": tmp_path}
            model, optimizer, job, _ = trainer(attach, mlp(), **options)
            train(model, optimizer, 3)
            job.close()
            tokens("first", kept)
            wait_until(lambda: "does not know this token" in second.log())
            tokens("second", kept)
            status = Paramctl(first).json("--credentials", tmp_path, "status", "--wait")
    assert [job["step"] for job in status["jobs"]] == [3]
