"""Who gets in: users, TLS and tokens, on real daemons."""

import contextlib
import secrets
import shutil
import signal
import subprocess
import threading

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import rsa

import paramd
from certificates import SERVER, Authority
from daemons import Daemon, as_user, run_paramd, the_complaint
from faults import restart_shards
from paramctl import PARAMCTL, Paramctl, run, the_error
from paramd._cluster import make_credentials
from raw_grpc import Conversation, Schema, connect
from secured import Code, bearer, code_of, connect_with, secured_cluster, status_code
from support import assert_matches, mlp, sgd, train, trainer, wait_until, wide_mlp

DENIED = Code.PERMISSION_DENIED.value[0]
READING = {
    "Identify",
    "GetStatus",
    "GetHistory",
    "ListSnapshots",
    "VerifySnapshot",
    "Session",
    "Exchange",
}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def secured(authority):
    with secured_cluster(authority, "--mutual-tls") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def schema(cluster):
    with connect(cluster.address) as channel:
        yield Schema(channel)


@pytest.fixture
def attach_with(attach, secured):
    def attach_with(credentials):
        return lambda *args, **options: attach(
            *args, address=secured.address, credentials=credentials, **options
        )

    return attach_with


def every_method(schema):
    # The daemon serves health without reflecting its descriptor.
    paths = ["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]
    for service in set(schema.service_names) - {"grpc.health.v1.Health"}:
        paths += [f"/{service}/{method.name}" for method in schema.methods(service)]
    assert {"/paramd.v1.Coordinator/Join", "/paramd.v1.Shard/Exchange"} < set(paths)
    return paths


@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_training_is_the_same_under_mutual_tls_and_tokens(attach_with, authority, transport):
    reference = wide_mlp()
    model, optimizer, job, _ = trainer(
        attach_with(authority.client), reference, transport=transport
    )
    train(model, optimizer, 3)
    job.snapshot("three")
    train(reference, sgd(reference), 3)
    assert_matches(job, reference)


def test_each_rpc_of_each_shard_refuses_a_missing_or_wrong_token(secured, authority, schema):
    token = authority.token
    wrong = [[], bearer(""), bearer(token[:-1]), bearer(token + "0"), [("authorization", token)]]
    for shard in Paramctl(secured).json("--credentials", authority.reader, "status")["shards"]:
        with connect_with(shard["address"], authority.client) as channel:
            codes = {
                code_of(channel, path, each) for path in every_method(schema) for each in wrong
            }
        assert codes == {Code.UNAUTHENTICATED}


def test_no_rpc_is_reached_without_a_trusted_certificate(secured, authority, schema, tmp_path):
    stranger = Authority(tmp_path)
    (stranger.client / "ca.crt").write_bytes(authority.ca)
    expired = authority.issue(tmp_path / "expired", days=-1)
    for channel in (
        connect(secured.address),
        connect_with(secured.address, authority.client, identify=False),
        connect_with(secured.address, stranger.client),
        connect_with(secured.address, expired),
    ):
        with channel:
            token = bearer(authority.token)
            assert {code_of(channel, path, token) for path in every_method(schema)} == {
                Code.UNAVAILABLE
            }


def test_exactly_the_writing_rpcs_refuse_a_read_only_token(secured, authority, schema):
    with connect_with(secured.address, authority.client) as channel:
        for path in every_method(schema):
            writes = path.startswith("/paramd.") and path.rpartition("/")[2] not in READING
            refusals = {Code.PERMISSION_DENIED, Code.UNAUTHENTICATED, Code.UNAVAILABLE}
            as_reader = code_of(channel, path, bearer(authority.read_only_token))
            assert {as_reader} & refusals == ({Code.PERMISSION_DENIED} if writes else set()), path
            assert code_of(channel, path, bearer(authority.token)) not in refusals, path


def test_a_read_only_stream_refuses_each_message_that_writes(
    secured, authority, schema, attach_with, job_name
):
    request, reply, frame = schema["TrainerMessage"], schema["CoordinatorMessage"], schema["Frame"]
    reference = mlp()
    job = trainer(attach_with(authority.client), reference).job
    kinds = {field.name for field in request.DESCRIPTOR.oneofs_by_name["kind"].fields}
    reading = {"attach", "hold", "release", "read_state", "seen", "routes", "heartbeat", "detach"}
    token = bearer(authority.read_only_token)
    with connect_with(secured.address, authority.client) as channel:
        session = Conversation(channel, "/paramd.v1.Coordinator/Session", token)
        session.send(request(id=1, attach={"job": job_name}))
        stamp = reply.FromString(next(session.incoming)).view.stamp
        assert reply.FromString(next(session.incoming)).HasField("attached")
        for kind in kinds - reading:
            session.send(request(id=2, **{kind: {}}))
            assert reply.FromString(next(session.incoming)).error.code == DENIED, kind
        session.finish()

        exchange = Conversation(channel, "/paramd.v1.Shard/Exchange", token)
        for header in ({"open": {"transport": "grpc"}}, {"scatter": {}}, {"write": {}}):
            exchange.send(frame(header=header | {"stamp": stamp}))
        codes = [frame.FromString(raw).header.result.error.code for raw in exchange.finish()]
    assert codes == [0, DENIED, DENIED]
    assert_matches(job, reference)


def test_a_reader_evaluates_and_exports_but_changes_nothing(
    secured, authority, attach_with, job_name, tmp_path
):
    reference = mlp()
    trainer(attach_with(authority.client), reference)
    attach, copy = attach_with(authority.reader), mlp()
    job = attach(copy)
    torch.testing.assert_close(copy(torch.ones(8)), reference(torch.ones(8)))
    for change in (
        lambda: job.load_state_dict(mlp().state_dict()),
        lambda: job.snapshot("mine"),
        lambda: trainer(attach, mlp()),
        lambda: attach(mlp(), keep_snapshots=1),
    ):
        with pytest.raises(paramd.Error, match="read-only"):
            change()
    with pytest.raises(paramd.Error, match="there is no job 'new'"):
        attach(mlp(), name="new")
    assert_matches(job, reference)
    env = {"PARAMD_CREDENTIALS": str(authority.reader), "PARAMD_ADDRESS": secured.address}
    assert run("export", job_name, tmp_path, env=env).returncode == 0
    assert "read-only" in the_error(run("job", "delete", job_name, env=env))


@contextlib.contextmanager
def obstinate_reader(cluster, authority, schema, job, *, hold):
    """Sends heartbeats, but never a Seen or a Release."""
    request, reply = schema["TrainerMessage"], schema["CoordinatorMessage"]
    with connect_with(cluster.address, authority.reader) as channel:
        token = bearer(authority.read_only_token)
        session = Conversation(channel, "/paramd.v1.Coordinator/Session", token)
        requests = [{"attach": {"job": job, "resume": True}}, *([{"hold": {}}] if hold else [])]
        for number, fields in enumerate(requests, 1):
            session.send(request(id=number, **fields))
            while reply.FromString(next(session.incoming)).id != number:
                pass
        done = threading.Event()

        def beat():
            while not done.wait(0.1):
                session.send(request(heartbeat={}))

        threading.Thread(target=beat).start()
        try:
            yield
        finally:
            done.set()
            session.outgoing.put(None)


def test_a_reader_blocks_neither_a_restore_nor_a_final_snapshot(authority, schema, attach):
    reference = mlp()
    with secured_cluster(authority, "--trainer-timeout=2", shards=1) as cluster:
        options = {"address": cluster.address, "credentials": authority.client, "name": "run"}
        model, optimizer, job, _ = trainer(attach, reference, **options)
        train(model, optimizer, 1)
        with obstinate_reader(cluster, authority, schema, "run", hold=False):
            job.restore("auto-0")
        train(model, optimizer, 2)
        with obstinate_reader(cluster, authority, schema, "run", hold=True):
            restart_shards(cluster, [0], signal.SIGTERM)
        train(reference, sgd(reference), 2)
        assert_matches(job, reference)


def test_tokens_alone_guard_a_daemon_on_loopback(authority, schema, tmp_path, attach):
    shutil.copy(authority.client / "token", tmp_path)
    with Daemon(tmp_path, *authority.token_args()) as daemon, connect(daemon.address) as channel:
        assert {code_of(channel, path) for path in every_method(schema)} == {Code.UNAUTHENTICATED}
        with pytest.raises(paramd.Error, match="wants a token; see PARAMD_CREDENTIALS"):
            attach(mlp(), address=daemon.address)
        attach(mlp(), address=daemon.address, credentials=tmp_path).close()


def test_a_shard_without_the_token_does_not_join(secured, authority, tmp_path):
    (tmp_path / "tokens").write_text(secrets.token_hex(16))
    args = [*authority.tls_args(), "--token-file", tmp_path / "tokens", "--shard-index=2"]
    with Daemon(tmp_path, *args, "--coordinator", secured.address) as spare:
        for token, cause in (
            (None, "not know this token"),
            (authority.read_only_token, "read-only"),
        ):
            if token:
                (tmp_path / "tokens").write_text(token)
            wait_until(lambda cause=cause: cause in spare.log())
        status = Paramctl(secured).json("--credentials", authority.reader, "status")
        assert len(status["shards"]) == 2


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no ca.crt"),
        ({"token"}, "as a daemon with TLS does"),
        ({"ca.crt", "token"}, "--mutual-tls"),
        ({"ca.crt", "tls.crt"}, "both tls.crt and tls.key"),
        ({"ca.crt", "tls.crt", "tls.key"}, "wants a token"),
    ],
)
def test_a_client_is_told_what_it_lacks(secured, authority, tmp_path, files, cause):
    for name in files:
        shutil.copy(authority.client / name, tmp_path)
    assert cause in Paramctl(secured).error("--credentials", tmp_path, "--timeout=2", "status")


def test_a_client_refuses_a_daemon_that_it_cannot_trust(secured, cluster, authority, tmp_path):
    def error(address, credentials):
        options = ["--address", address, "--credentials", credentials, "--timeout=2"]
        return the_error(run(*options, "status"))

    assert "is not signed by" in error(secured.address, Authority(tmp_path).client)
    assert "it has no TLS" in error(cluster.address, authority.client)
    other_name = secured.address.replace("127.0.0.1", "localhost")
    assert "does not name that host" in error(other_name, authority.client)
    assert "No such file" in error(secured.address, tmp_path / "missing")


@pytest.mark.parametrize(
    "form", ["{0}\n{1}", "\ufeff{0}\r\n{1}\r\n", "# Team A\n\n  {0} \n\t{1}\n\n", "{0}\r{1}\r"]
)
def test_token_files_are_read_as_editors_save_them(tmp_path, form):
    tokens = [secrets.token_urlsafe(24) for _ in range(2)]
    (tmp_path / "token").write_bytes(form.format(*tokens).encode())
    with Daemon(tmp_path, "--token-file", tmp_path / "token") as daemon:
        assert Paramctl(daemon).json("--credentials", tmp_path, "status", "--wait")["ready"]
        with connect(daemon.address) as channel:
            codes = [status_code(channel, token) for token in [*tokens, "# Team A"]]
    assert codes == [Code.OK, Code.OK, Code.UNAUTHENTICATED]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no token"),
        (b"\nhunter2\n", "line 2 of"),
        (b"hunter2 hunter2 hunter2", "without spaces"),
        (("hunter2" * 3).encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_token_file_is_refused_without_quoting_it(tmp_path, content, cause):
    (tmp_path / "token").write_bytes(content)
    complaint = the_complaint(
        run_paramd("--data-dir", tmp_path, "--token-file", tmp_path / "token")
    )
    assert cause in complaint
    assert "hunter2" not in complaint


@pytest.mark.parametrize(
    ("issued", "args", "cause"),
    [
        ({"days": -1}, [], "certificate has expired"),
        ({"hosts": ["*.example"]}, [], "does not name '127.0.0.1'"),
        ({"hosts": ["*.example"]}, ["--advertise=a.b.example:1"], "does not name 'a.b.example'"),
        ({"usages": [SERVER]}, ["--mutual-tls"], "must also do for a client"),
        ({"key": rsa.generate_private_key(65537, 1024)}, [], "too weak"),
        ({"password": b"secret"}, [], "no unencrypted private key"),
    ],
)
def test_a_certificate_that_cannot_work_ends_start_up(tmp_path, issued, args, cause):
    authority = Authority(tmp_path)
    authority.issue(authority.server, **issued)
    assert cause in the_complaint(run_paramd("--data-dir", tmp_path, *authority.tls_args(), *args))


def test_files_that_do_not_go_together_end_start_up(tmp_path):
    own, other = Authority(tmp_path / "own"), Authority(tmp_path / "other")
    ca, certificate, key = own.tls_args()
    tokens, readers = own.token_args()
    for args, cause in (
        ([certificate, key], "go together"),
        (["--mutual-tls"], "--mutual-tls needs"),
        ([readers], "needs --token-file"),
        (["--token-file", ""], "it is empty"),
        ([tokens, "--read-only-token-file", own.server / "tokens"], "is also in --token-file"),
        ([ca, certificate, other.tls_args()[2]], "is not the key of"),
        ([other.tls_args()[0], certificate, key], "issuer"),
        ([ca, "--tls-cert", own.server / "tokens", key], "holds no certificate"),
    ):
        assert cause in the_complaint(run_paramd("--data-dir", tmp_path, *args))


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1"])
def test_listening_beyond_loopback_needs_both_encryption_and_authentication(tmp_path, host):
    authority = Authority(tmp_path)
    args = ["--data-dir", tmp_path, f"--listen={host}:0", "--advertise=127.0.0.1:1"]
    for given in ([], authority.tls_args(), authority.token_args()):
        assert "or pass --insecure" in the_complaint(run_paramd(*args, *given))
    assert "tokens need TLS" in the_complaint(run_paramd(*args, *given, "--insecure"))


def test_credentials_or_insecure_allow_it(tmp_path):
    isolated = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make a network namespace")
    authority = Authority(tmp_path)
    args = ["--listen=0.0.0.0:0", "--advertise=127.0.0.1:1"]
    for given in (authority.daemon_args(), [*authority.tls_args(), "--mutual-tls"], ["--insecure"]):
        with Daemon(tmp_path, *args, *given, prefix=isolated) as daemon:
            assert ("are not safe" in daemon.log()) == ("--insecure" in given)


def test_a_secured_local_cluster_needs_credentials(authority):
    with pytest.raises(ValueError, match="credentials="):
        paramd.LocalCluster(1, daemon_args=authority.daemon_args())


def status_as(uid, address, *words):
    command = [*as_user(uid), PARAMCTL, "--address", address, *words, "status"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_without_credentials_only_the_daemons_own_user_gets_in(schema, tmp_path):
    with Daemon(tmp_path, prefix=as_user(65534)) as daemon, connect(daemon.address) as channel:
        assert status_as(65534, daemon.address).returncode == 0
        assert {code_of(channel, path) for path in every_method(schema)} == {Code.UNAUTHENTICATED}


def test_another_user_is_told_why_and_gets_in_by_a_token_or_insecure(authority, tmp_path):
    token = shutil.copy(authority.client / "token", tmp_path)
    with Daemon(tmp_path / "private") as daemon:
        assert "admits only user 0" in the_error(status_as(4242, daemon.address))
    with Daemon(tmp_path / "tls", *authority.tls_args()) as daemon:
        result = status_as(4242, daemon.address, "--credentials", authority.client)
        assert "admits only user 0" in the_error(result)
    with Daemon(tmp_path / "open", "--insecure") as daemon:
        assert status_as(4242, daemon.address).returncode == 0
    with Daemon(tmp_path / "shared", "--token-file", token, prefix=as_user(4243)) as daemon:
        assert status_as(4242, daemon.address, "--credentials", tmp_path).returncode == 0


def test_neither_a_trainer_nor_a_shard_connects_to_another_users_daemon(tmp_path, attach):
    with Daemon(tmp_path, "--insecure", prefix=as_user(4242)) as foreign:
        with pytest.raises(paramd.Error, match="it belongs to user 4242"):
            attach(mlp(), address=foreign.address.replace("127.0.0.1", "localhost"))
        args = ["--data-dir", tmp_path / "own", "--listen=127.0.0.1:0", "--shard-index=1"]
        shard = run_paramd(*args, "--coordinator", foreign.address)
        assert "it belongs to user 4242" in the_complaint(shard)


def test_a_token_without_tls_stays_on_loopback(authority, tmp_path):
    isolated = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make a network namespace")
    shutil.copy(authority.client / "token", tmp_path)
    command = [*isolated, PARAMCTL, "--address=192.0.2.1:1", "--credentials", tmp_path, "status"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "a token needs TLS" in the_error(result)


def test_paramctl_makes_private_credentials_that_no_other_run_shares(tmp_path):
    own, other = tmp_path / "own", tmp_path / "other"
    args = make_credentials(own, ["127.0.0.2", "node-0.example"])
    make_credentials(other, ["127.0.0.2"])
    files = {path: path.read_bytes() for path in own.iterdir()}
    assert [path for path in (own, *files) if path.stat().st_mode & 0o077] == []
    assert files[own / "token"] != (other / "token").read_bytes()
    with Daemon(tmp_path, *args, "--mutual-tls", "--listen=127.0.0.2:0") as daemon:
        assert Paramctl(daemon).json("--credentials", own, "status", "--wait")["ready"]
        assert "not signed" in Paramctl(daemon).error(
            "--credentials", other, "--timeout=1", "status"
        )

    assert run("credentials", own, "node-0.example").returncode == 0
    assert "does not name 'node-1'" in the_error(run("credentials", own, "node-1"))
    assert {path: path.read_bytes() for path in own.iterdir()} == files
    assert "neither a host's name" in the_error(
        run("credentials", tmp_path / "bad", "a,IP:1.1.1.1")
    )
    assert not (tmp_path / "bad").exists()
