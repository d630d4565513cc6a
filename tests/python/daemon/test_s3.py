"""Snapshots in a real S3 server, with faults between it and the daemons."""

import collections
import contextlib
import datetime
import itertools
import json
import os
import shlex
import shutil
import signal
from urllib.parse import parse_qsl

import pytest
from botocore.credentials import Credentials

import paramd
from bench import s3_server
from bench.s3_server import BUCKET, REGION
from certificates import Authority
from daemons import Daemon, run_paramd, the_complaint
from monitoring import program
from paramctl import Paramctl, run
from run_support import SCRIPT, assert_trained_as_one_process, data_dirs, launchers, starts
from s3_proxy import Proxy, Reply, error, serving
from support import (
    DEADLINE,
    adamw,
    assert_equal,
    batch_norm_net,
    mlp,
    train,
    trainer,
    wait_until,
    wide_mlp,
)

JOB = "Run/é 1+1"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server.running(program("weed"), tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(autouse=True)
def variables(server, tmp_path, monkeypatch):
    """Nothing of this machine's AWS settings is left, and its metadata service is never asked."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    files = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
    for name, value in (server.variables() | {k: tmp_path / v for k, v in files.items()}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


class Folder:
    def __init__(self, server):
        self.prefix = f"team a&b/%41+é/{next(_numbers)}/"
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.client = server.client()

    def keys(self, below=""):
        listed = self.client.list_objects_v2(Bucket=BUCKET, Prefix=self.prefix + below)
        return [each["Key"] for each in listed.get("Contents", []) if each["Size"]]

    def uploads(self):
        listed = self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=self.prefix)
        return [each["Key"] for each in listed.get("Uploads", [])]


@pytest.fixture
def folder(server):
    return Folder(server)


@pytest.fixture
def proxy(server, variables, monkeypatch):
    with serving(proxy := Proxy(server)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield proxy


@pytest.fixture
def new_cluster(folder, tmp_path):
    """Each has new data directories. It is stopped gracefully, so S3 holds all that is left."""

    @contextlib.contextmanager
    def new_cluster(shards=1):
        with contextlib.ExitStack() as stack:
            flags = [f"--snapshot-dir={folder.url}", f"--shards={shards}"]
            first = stack.enter_context(Daemon(tmp_path / str(next(_numbers)), *flags))
            for index in range(1, shards):
                flags = [f"--shard-index={index}", f"--coordinator={first.address}"]
                stack.enter_context(Daemon(tmp_path / str(next(_numbers)), *flags))
            Paramctl(first).text("status", "--wait")
            yield first
            first.process.terminate()
            assert first.process.wait(DEADLINE) == 0, first.log()

    return new_cluster


@pytest.fixture
def complaint(folder, tmp_path):
    def complaint(url=folder.url):
        flags = [f"--data-dir={tmp_path / 'refused'}", "--listen=127.0.0.1:0", "--exit-with-stdin"]
        return the_complaint(run_paramd(*flags, f"--snapshot-dir={url}", input=""))

    return complaint


def partly_frozen():
    model = wide_mlp()
    model[0].requires_grad_(False)
    return model


def check_a_jobs_life(attach, new_cluster, make_model=partly_frozen):
    """It moves to a cluster of another size, and goes on as it did on the first."""
    with new_cluster(1) as first:
        model, optimizer, job, _ = trainer(
            attach, make_model(), adamw, name=JOB, address=first.address
        )
        train(model, optimizer, 2)
        job.snapshot("Two steps")
        train(model, optimizer, range(2, 3))
        expected = job.state_dict()
        job.close()
    with new_cluster(2) as second:
        options = {"name": JOB, "address": second.address, "resume": True}
        model, optimizer, job, _ = trainer(attach, make_model(), adamw, **options)
        assert_equal(job.state_dict(), expected)
        job.restore("Two steps")
        train(model, optimizer, range(2, 3))
        assert_equal(job.state_dict(), expected)
        job.close()
        Paramctl(second).text("job", "delete", JOB)


def test_a_fork_has_objects_of_its_own(attach, new_cluster):
    with new_cluster() as cluster:
        model, optimizer, job, _ = trainer(attach, partly_frozen(), address=cluster.address)
        train(model, optimizer, 1)
        expected = job.state_dict()
        job.fork(JOB)
        job.close()
        Paramctl(cluster).text("job", "delete", job.name)
        with attach(wide_mlp(), name=JOB, address=cluster.address, resume=True) as fork:
            assert_equal(fork.state_dict(), expected)


@pytest.mark.parametrize("make_model", [partly_frozen, batch_norm_net])
def test_a_job_outlives_its_cluster_and_leaves_nothing(attach, new_cluster, folder, make_model):
    check_a_jobs_life(attach, new_cluster, make_model)
    assert (folder.keys(), folder.uploads()) == (
        [folder.prefix + "id", folder.prefix + "owner"],
        [],
    )


def test_requests_over_tls_keep_to_s3s_limits(
    attach, new_cluster, server, tmp_path, monkeypatch, complaint
):
    certificates = Authority(tmp_path / "authority").server
    with serving(proxy := Proxy(server), certificates) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", url)
        assert "certificate" in complaint()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates / "ca.crt"))
        check_a_jobs_life(attach, new_cluster)
    uploads = collections.defaultdict(dict)
    for each in proxy.requests:
        if "partNumber" in each.query:
            uploads[each.query["uploadId"]][int(each.query["partNumber"])] = each.body
    assert uploads
    for sizes in uploads.values():
        assert sorted(sizes) == list(range(1, len(sizes) + 1))
        assert min(sizes[number] for number in range(1, len(sizes))) >= 5 << 20


FAULTS = {
    "throttled": lambda proxy, request: error(503, "SlowDown"),
    "request lost": lambda proxy, request: None,
    "reply lost": lambda proxy, request: proxy.forward(request) and None,
    "reply cut short": lambda proxy, request: proxy.forward(request)._replace(is_cut_short=True),
    "error after 200": lambda proxy, request: (
        error(200, "InternalError")
        if request.method == "POST"
        else error(400, "RequestTimeout")
        if request.method != "HEAD"
        else error(500, "")
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_try_of_every_request_may_fail(attach, new_cluster, proxy, folder, fault):
    tries = collections.Counter()

    def rule(request):
        same = request.method, request.target, request.headers.get("range"), hash(request.body)
        tries[same] += 1
        return FAULTS[fault](proxy, request) if tries[same] == 1 else proxy.forward(request)

    proxy.rule = rule
    check_a_jobs_life(attach, new_cluster)
    assert (folder.keys("jobs"), folder.uploads()) == ([], [])


def test_listings_may_come_in_pages(attach, new_cluster, proxy, folder):
    def rule(request):
        if "list-type" in request.query:
            request = request._replace(target=request.target + "&max-keys=1")
        return proxy.forward(request)

    proxy.rule = rule
    check_a_jobs_life(attach, new_cluster, mlp)
    assert any("continuation-token" in each.query for each in proxy.requests)
    assert folder.keys("jobs") == []


@pytest.mark.parametrize("refused", ["partNumber=2", ".json", "/HEAD"])
def test_a_refused_write_fails_only_its_snapshot(attach, new_cluster, proxy, folder, refused):
    with new_cluster() as daemon:
        model, optimizer, job, _ = trainer(attach, wide_mlp(), adamw, address=daemon.address)
        train(model, optimizer, 1)
        before = folder.keys()
        proxy.rule = lambda request: (
            error(403, "AccessDenied")
            if request.method == "PUT" and refused in request.target
            else proxy.forward(request)
        )
        with pytest.raises(paramd.Error, match=r"cannot write s3://snapshots/team.*AccessDenied"):
            job.snapshot("refused")
        assert (folder.keys(), folder.uploads()) == (before, [])
        proxy.rule = proxy.forward
        train(model, optimizer, range(1, 2))
        job.snapshot("refused")
        job.close()


def test_a_write_of_the_head_that_arrives_late_is_refused(attach, new_cluster, proxy):
    writes = []

    def rule(request):
        if request.method == "PUT" and request.target.endswith("/HEAD"):
            writes.append(request)
        return proxy.forward(request)

    proxy.rule = rule
    with new_cluster() as daemon:
        model, optimizer, job, _ = trainer(attach, mlp(), address=daemon.address)
        for step in range(2):
            train(model, optimizer, 1)
            job.snapshot(f"step-{step}")
        assert [proxy.forward(each).status for each in writes[:2]] == [412, 412]
        job.close()


def refusing(proxy, is_refused, status=403):
    proxy.rule = lambda request: (
        error(status, "Staged") if is_refused(request) else proxy.forward(request)
    )


def test_steps_outlast_a_head_that_moved_unknown_to_the_cluster(attach, proxy, folder, tmp_path):
    def rule(request):
        reply = proxy.forward(request)
        if request.method != "PUT" or not request.target.endswith("/HEAD"):
            return reply
        refusing(proxy, lambda _: True)
        return None

    def start():
        return Daemon(tmp_path / "0", f"--snapshot-dir={folder.url}")

    with start() as daemon:
        model, optimizer, job, _ = trainer(attach, mlp(), name="run", address=daemon.address)
        proxy.rule = rule
        for name in ("moves the head", "fails sooner"):
            train(model, optimizer, 1)
            with pytest.raises(paramd.Error, match="Staged"):
                job.snapshot(name)
        train(model, optimizer, 1)
        job.close()
        daemon.process.kill()
        daemon.process.wait()
        proxy.rule = proxy.forward
        with start() as successor:
            assert [
                job["step"] for job in Paramctl(successor).json("status", "--wait")["jobs"]
            ] == [3]


@pytest.mark.slow
def test_a_long_outage_withdraws_no_possible_head_and_ends_no_daemon(
    attach, proxy, folder, tmp_path
):
    """Each of two clusters sits out one whole round of retries."""
    other = f"--snapshot-dir={folder.url}other"
    with (
        Daemon(tmp_path / "a", f"--snapshot-dir={folder.url}") as saving,
        Daemon(tmp_path / "b", other, "--shards=2") as starting,
    ):
        model, optimizer, job, _ = trainer(attach, mlp(), name="run", address=saving.address)
        train(model, optimizer, 1)
        refusing(
            proxy,
            lambda x: (
                x.query.get("prefix", "").endswith("other/jobs/")
                or (x.method == "PUT" and x.target.endswith("/HEAD"))
            ),
            503,
        )
        with Daemon(tmp_path / "c", "--shard-index=1", f"--coordinator={starting.address}"):
            with pytest.raises(paramd.Error, match="Staged"):
                job.snapshot("late")
            assert folder.keys("jobs/run/snapshots/late")
            wait_until(lambda: "trying again" in starting.log())
            proxy.rule = proxy.forward
            Paramctl(starting).text("status", "--wait")
        Paramctl(saving).text("snapshot", "verify", "run", "late")
        job.close()


def test_a_job_whose_deletion_broke_off_stays_offline(attach, proxy, folder, tmp_path):
    with Daemon(tmp_path / "0", f"--snapshot-dir={folder.url}") as daemon:
        trainer(attach, mlp(), name="run", address=daemon.address).job.close()
        refusing(proxy, lambda request: request.method == "DELETE" and ".json" in request.target)
        assert "Staged" in Paramctl(daemon).error("job", "delete", "run")
    proxy.rule = proxy.forward
    with Daemon(tmp_path / "0", f"--snapshot-dir={folder.url}") as daemon:
        assert "deletion broke off" in Paramctl(daemon).error("status", "--wait")
        Paramctl(daemon).text("job", "delete", "run")
    assert folder.keys("jobs") == []


def test_of_two_copies_to_one_place_the_second_is_refused(attach, new_cluster, proxy, folder):
    words = ["snapshot", "copy", "run", "auto-0", folder.url + "copy", "--snapshot-dir", folder.url]
    results = []

    def overtake(request):
        if request.method == "PUT" and "/copy/" in request.target:
            proxy.rule = proxy.forward
            results.append(run(*words).returncode)
        return proxy.forward(request)

    with new_cluster() as daemon:
        trainer(attach, mlp(), name="run", address=daemon.address).job.close()
    proxy.rule = overtake
    results.append(run(*words).returncode)
    assert (results, len(folder.keys("copy"))) == ([0, 1], 2)


def test_a_damaged_object_is_named(attach, new_cluster, folder):
    with new_cluster() as daemon:
        job = trainer(attach, mlp(), name="run", address=daemon.address).job
        (key,) = folder.keys("jobs/run/files")
        content = folder.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
        folder.client.put_object(
            Bucket=BUCKET, Key=key, Body=content[:-1] + bytes([content[-1] ^ 1])
        )
        assert f"{key} is damaged" in Paramctl(daemon).error("snapshot", "verify", "run")
        job.close()


def test_a_new_owner_aborts_only_its_own_directorys_uploads(new_cluster, folder):
    for key in ("jobs/run/files/trainable-0.safetensors", "jobs-of-others/file"):
        folder.client.create_multipart_upload(Bucket=BUCKET, Key=folder.prefix + key)
    with new_cluster():
        assert folder.uploads() == [folder.prefix + "jobs-of-others/file"]


def test_a_running_cluster_keeps_its_directory_and_a_killed_ones_successor_does_not_wait(
    folder, proxy, tmp_path, complaint
):
    with Daemon(tmp_path / "0", f"--snapshot-dir={folder.url}"):
        assert "another running cluster owns" in complaint()
    proxy.requests.clear()
    with Daemon(tmp_path / "0", f"--snapshot-dir={folder.url}"):
        methods = [each.method for each in proxy.requests if each.target.endswith("/owner")]
        assert methods[:2] == ["GET", "PUT"]


@pytest.mark.slow
def test_a_frozen_owner_is_displaced_and_then_changes_nothing(
    attach, new_cluster, folder, tmp_path
):
    with Daemon(tmp_path / "frozen", f"--snapshot-dir={folder.url}") as frozen:
        trainer(attach, mlp(), name="run", address=frozen.address).job.close()
        frozen.process.send_signal(signal.SIGSTOP)
        with new_cluster() as successor:
            before = folder.keys()
            frozen.process.send_signal(signal.SIGCONT)
            assert "taken over" in Paramctl(frozen).error("snapshot", "create", "run", "late")
            assert (folder.keys(), Paramctl(successor).snapshots("run")) == (before, ["auto-0"])


def test_a_shard_that_cannot_read_s3_waits_and_says_why(new_cluster, proxy, tmp_path):
    with new_cluster() as first:
        proxy.rule = lambda request: (
            error(403, "AccessDenied") if request.target.endswith("/id") else proxy.forward(request)
        )
        with Daemon(tmp_path / "late", "--shard-index=1", f"--coordinator={first.address}") as late:
            wait_until(lambda: "AccessDenied" in late.log())
            proxy.rule = proxy.forward
            wait_until(lambda: "shard 1 joined" in first.log())


def test_portable_copies_go_to_and_from_s3(attach, new_cluster, folder, tmp_path):
    with new_cluster() as daemon:
        model, optimizer, job, _ = trainer(
            attach, partly_frozen(), adamw, name=JOB, address=daemon.address
        )
        train(model, optimizer, 2)
        job.snapshot("two")
        train(model, optimizer, range(2, 3))
        expected = job.state_dict()
        job.close()
        ctl, in_s3 = Paramctl(daemon), folder.url + "copy"
        ctl.text("snapshot", "copy", JOB, "two", in_s3)
        assert "exists already" in ctl.error("snapshot", "copy", JOB, "two", in_s3)
        assert "needs a folder on this machine" in ctl.error("export", JOB, in_s3)
    here = tmp_path / "copy"
    assert run("snapshot", "copy", JOB, "two", here, "--snapshot-dir", folder.url).returncode == 0
    sources = [[here], [in_s3], [JOB, "--snapshot=two", "--snapshot-dir", folder.url]]
    for number, source in enumerate(sources):
        assert run("export", *source, tmp_path / f"model-{number}").returncode == 0
    (_,) = {(tmp_path / f"model-{n}/model.safetensors").read_bytes() for n in range(len(sources))}

    for number, weights in enumerate([in_s3, here]):
        options = {"name": f"from-s3-{number}", "weights": weights}
        model, optimizer, job, _ = trainer(attach, partly_frozen(), adamw, **options)
        train(model, optimizer, range(2, 3))
        assert_equal(job.state_dict(), expected)
    with pytest.raises(paramd.Error, match=r"s3://snapshots/none is no portable snapshot"):
        trainer(attach, mlp(), weights="s3://snapshots/none")


@pytest.mark.parametrize(
    ("url", "variable", "value", "cause"),
    [
        ("s3://", None, None, "is not of the form s3://BUCKET/PREFIX"),
        ("s3://missing/prefix", None, None, "NoSuchBucket"),
        (None, "AWS_SECRET_ACCESS_KEY", "wrong", "SignatureDoesNotMatch"),
        (None, "AWS_ACCESS_KEY_ID", "", "there are no AWS credentials"),
        (None, "AWS_ENDPOINT_URL", "ftp://127.0.0.1", "ftp"),
    ],
)
def test_a_bad_setting_ends_start_up_with_one_line(
    complaint, folder, monkeypatch, url, variable, value, cause
):
    if variable is not None:
        monkeypatch.setenv(variable, value)
    assert cause in complaint(url or folder.url)


def test_a_server_that_would_not_do_is_refused(complaint, proxy):
    proxy.rule = lambda request: proxy.forward(request._replace(headers={}))
    assert "ignores If-Match" in complaint()
    proxy.rule = lambda _: error(301, "PermanentRedirect", x_amz_bucket_region="ap-south-1")
    assert "set AWS_REGION to the bucket's 'ap-south-1'" in complaint()
    proxy.rule = lambda request: Reply(404) if request.query == {} else Reply(200, b"<html/>")
    assert "the reply is not S3's" in complaint()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_profile_gives_keys_and_a_region(
    new_cluster, server, complaint, tmp_path, monkeypatch, newline
):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    keys = f"aws_access_key_id = {server.key_id}\nAWS_Secret_Access_Key={server.secret} "
    text = (
        f"[work] ; Mine.\n{keys}\n# aws_access_key_id = old\n\n[default]\naws_access_key_id = other"
    )
    (tmp_path / "credentials").write_text(text, "utf-8-sig", newline=newline)
    (tmp_path / "config").write_text(
        f"[profile work]\nregion = {REGION}\n[default]\nrole_arn = a", newline=newline
    )
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "AWS_PROFILE is 'absent', but there is no such profile" in complaint()
    monkeypatch.setenv("AWS_PROFILE", "")
    assert "the AWS profile has role_arn" in complaint()
    monkeypatch.setenv("AWS_PROFILE", "work")
    with serving(proxy := Proxy(server)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with new_cluster():
            assert proxy.requests


class Issuer:
    """Stands in for STS, for a container's agent and for an instance's metadata service."""

    def __init__(self, proxy):
        self._proxy = proxy
        self.issued = []
        self._is_throttled = True

    def __call__(self, request):
        if request.target == "/latest/api/token":
            return Reply(200, b"proof")
        form = dict(parse_qsl(request.body.decode()))
        if form and self._is_throttled:
            self._is_throttled = False
            return error(400, "IDPCommunicationError")
        proofs = [request.headers.get(x) for x in ("authorization", "x-aws-ec2-metadata-token")]
        if "proof" not in [form.get("WebIdentityToken"), *proofs]:
            return Reply(401)
        if request.target.endswith("/security-credentials/"):
            return Reply(200, b"role")
        self.issued.append(key_id := f"temporary{len(self.issued)}")
        keys = self._proxy.keys[key_id] = Credentials(key_id, "se/cr+et", "to/ken+=" * 200)
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
        fields = {"AccessKeyId": key_id, "SecretAccessKey": keys.secret_key}
        fields["Expiration"] = f"{expiry:%Y-%m-%dT%H:%M:%SZ}"
        if form.get("RoleArn") != "arn:role":
            return Reply(200, json.dumps(fields | {"Token": keys.token}).encode())
        text = "".join(
            f"<{k}>{v}</{k}>" for k, v in (fields | {"SessionToken": keys.token}).items()
        )
        for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "Response"):
            text = f"<{tag}>{text}</{tag}>"
        return Reply(200, text.encode())


@pytest.mark.parametrize(
    "settings",
    [
        {"ENDPOINT_URL_STS": "{url}", "WEB_IDENTITY_TOKEN_FILE": "{file}", "ROLE_ARN": "arn:role"},
        {"CONTAINER_CREDENTIALS_FULL_URI": "{url}", "CONTAINER_AUTHORIZATION_TOKEN_FILE": "{file}"},
        {"EC2_METADATA_SERVICE_ENDPOINT": "{url}", "EC2_METADATA_DISABLED": "false"},
    ],
    ids=["web identity", "container", "instance"],
)
def test_temporary_credentials_are_kept_until_they_expire(
    attach, new_cluster, proxy, tmp_path, monkeypatch, settings
):
    (tmp_path / "token").write_text("proof\n")
    with serving(issuer := Issuer(proxy)) as url:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value.format(url=url, file=tmp_path / "token"))
        with new_cluster() as daemon:
            assert issuer.issued == ["temporary0"]
            proxy.rule = lambda request: (
                error(400, "ExpiredToken")
                if "temporary0" in request.headers["authorization"]
                else proxy.forward(request)
            )
            trainer(attach, mlp(), address=daemon.address).job.close()
            assert len(issuer.issued) > 1
            assert "se/cr+et" not in daemon.log()


def test_a_local_cluster_needs_no_folder_to_keep_its_jobs_there(attach, folder, job_name):
    with paramd.LocalCluster(2, daemon_args=["--snapshot-dir", folder.url]) as cluster:
        model, optimizer, job, _ = trainer(attach, mlp(), address=cluster.address)
        train(model, optimizer, 2)
        job.close()
    assert (cluster.snapshot_dir, cluster.data_dir.exists()) == (folder.url, False)
    with paramd.LocalCluster(1, daemon_args=[f"--snapshot-dir={folder.url}"]) as cluster:
        assert Paramctl(cluster).job(job_name)["step"] == 2


@pytest.mark.slow
def test_a_run_goes_on_from_there_without_its_data_directory(folder, tmp_path):
    words = ["--job-name=run", f"--shard-args=--snapshot-dir {shlex.quote(folder.url)}", SCRIPT]
    with launchers(tmp_path) as launch:
        failed = launch("--max-restarts=0", *words, "exit:0:2").ends_with(7)
        assert f"the committed steps are in {folder.url}" in failed.output
        shutil.rmtree(*data_dirs(tmp_path))
        launch(*words).ends_with(0)
    assert [start["step"] for start in starts(tmp_path)] == [0, 2]
    assert_trained_as_one_process(tmp_path)
    assert data_dirs(tmp_path) == []
    assert folder.keys("jobs/run/snapshots/auto-4.json")
