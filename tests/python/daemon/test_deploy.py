"""deploy/'s images, compose file and Job, as far as they run without a container engine."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import psutil
import pytest
import yaml

import paramd
from certificates import Authority
from faults import restart_shards
from monitoring import DEPLOY, ROOT, do_without, program
from paramctl import PARAMCTL, Paramctl, run, the_error
from support import DEADLINE, wait_until

PARAMD = PARAMCTL.with_name("paramd")
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
JOB = yaml.safe_load((DEPLOY / "trainer-job.yaml").read_text())
SHARDS = ["shard-0", "shard-1"]
USER = 65532


def instructions(target, device):
    """The instructions that make the image, starting with those of its base stages."""
    stages = {}
    for line in DOCKERFILE.replace("\\\n", "").replace("${DEVICE}", device).splitlines():
        if match := re.fullmatch(r"FROM (\S+) AS (\S+)", line):
            base, name = match.groups()
            current = stages[name] = list(stages.get(base, [f"FROM {base}"]))
        elif stages and line and not line.startswith("#"):
            assert set(re.findall(r"--from=(\S+)", line)) <= stages.keys()
            current.append(line)
    return stages[target] if target else current


class Container:
    """The daemon's image, with only its programs and the packages that the Dockerfile derives."""

    def __init__(self, root):
        self.root = root
        for folder in ("usr/lib", "usr/lib64", "usr/local/bin", "proc", "dev", "data", "snapshots"):
            (root / folder).mkdir(parents=True)
        (root / "credentials").mkdir()
        for link in ("lib", "lib64"):
            (root / link).symlink_to(f"usr/{link}")
        script = [DEPLOY / "runtime-packages.sh", PARAMD, PARAMCTL]
        self.packages = subprocess.check_output(script, text=True).split()
        listing = subprocess.check_output(["dpkg-query", "--listfiles", *self.packages], text=True)
        for file in map(Path, re.findall(r"^/.*\.so[.\d]*$", listing, re.MULTILINE)):
            folder = root / file.parent.resolve().relative_to("/")
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder, follow_symlinks=False)
        for each in (PARAMD, PARAMCTL):
            shutil.copy(each, root / "usr/local/bin")

    def command(self, words, environment, volumes=(), *, own_network=False):
        root = self.root
        steps = [
            ["mount", "--bind", root, root],
            ["mount", "-o", "remount,bind,ro", root],
            *(["mount", "--rbind", f"/{name}", root / name] for name in ("proc", "dev")),
            *(["mount", "--bind", folder, f"{root}{target}"] for folder, target in volumes),
            [
                *("exec", "env", "-i", "PATH=/usr/local/bin"),
                *(f"{name}={value}" for name, value in environment.items()),
                *(program("unshare"), f"--map-user={USER}", f"--map-group={USER}"),
                *(f"--root={root}", *words),
            ],
        ]
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        network = ["--net"] if own_network else []
        return ["unshare", "--map-root-user", "--mount", *network, "sh", "-ec", script]


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    program("dpkg-query")
    probe = [program("unshare"), "--map-root-user", "--mount", "--net", "true"]
    if subprocess.run(probe, capture_output=True).returncode != 0:
        do_without("this system gives no user namespaces")
    return Container(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def compose():
    command = [program("docker-compose"), "--file", DEPLOY / "compose.yaml", "config"]
    result = subprocess.run([*command, "--format", "json"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def credentials(container, compose, tmp_path):
    """The volume, once the service that fills it has run twice, as after a restart."""
    service = compose["services"]["credentials"]
    (mount,) = service["volumes"]
    (tmp_path / mount["source"]).mkdir()
    volumes = [(tmp_path / mount["source"], mount["target"])]
    for _ in range(2):
        subprocess.run(container.command(service["entrypoint"], {}, volumes), check=True)
    return volumes


@pytest.fixture
def start_service(container, compose, credentials, tmp_path):
    """Runs a service of the compose file in the daemon's image, and gives its process."""

    def start_service(name, *, own_network=False, **overrides):
        service = compose["services"][name]
        volumes = [(tmp_path / each["source"], each["target"]) for each in service["volumes"]]
        for folder, _ in volumes:
            folder.mkdir(exist_ok=True)
        environment = {k: v for k, v in (service.get("environment", {}) | overrides).items() if v}
        words = ["paramd", *(service.get("command") or [])]
        command = container.command(words, environment, volumes, own_network=own_network)
        return stack.enter_context(running(command))

    with contextlib.ExitStack() as stack:
        yield start_service


@pytest.fixture
def start_shard(start_service):
    """Gives the shard's process and address."""

    def start_shard(name, **options):
        process = start_service(name, **options)
        line = process.stdout.readline()
        assert line.startswith("paramd listening on ")
        return process, line.split()[-1]

    return start_shard


def trainer_command(command, steps):
    assert (command[0], command[-2]) == ("python", "--steps")
    return [sys.executable, *command[1:-1], str(steps)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_images_share_a_base_and_run_as_the_charts_user(device):
    daemon, trainer = instructions(None, device), instructions("trainer", device)
    assert daemon == instructions("daemon", device)
    assert daemon[-2:] == [f"USER {USER}:{USER}", 'ENTRYPOINT ["paramd"]']
    assert f"USER {USER}:{USER}" in trainer
    build = instructions("programs", device)
    assert daemon[0] == trainer[0] == build[0] == "FROM ${BASE}"
    assert any("nvcc" in line for line in build) == (device == "cuda")


def test_the_build_context_has_all_that_the_build_reads():
    context = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert [path for path in context if not (ROOT / path).exists()] == []

    cmake = (ROOT / "CMakeLists.txt").read_text().partition("if(PARAMD_TESTS)")[0]
    needed = re.search(r"foreach\(directory (.+)\)", cmake)[1].split()
    needed += re.findall(r"include\((\w+/[\w/.]+)\)", cmake)  # The others are CMake's own.
    needed += re.findall(r"add_subdirectory\(([\w/.]+)\)", cmake)
    needed += re.findall(r"(?:COPY|RUN) (\w+/\S+)", DOCKERFILE)
    for path in map(Path, needed):
        assert any(path.is_relative_to(each) for each in context), path


def test_the_images_tags_are_the_projects_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    text = "".join(path.read_text() for path in DEPLOY.iterdir())
    assert set(re.findall(r"paramd(?:-trainer)?:(\d+\.[\d.]+)", text)) == {version}


def test_run_time_packages_are_libraries_and_none_is_left_out_silently(container, tmp_path):
    assert "libc6" in container.packages
    assert [name for name in container.packages if name.endswith("-dev")] == []
    script = DEPLOY / "runtime-packages.sh"
    extensions = list((ROOT / "python" / "paramd").glob("*.so"))
    assert "libgomp1" in subprocess.check_output([script, *extensions], text=True).split()

    stray = shutil.copy(next(container.root.glob("usr/lib/*/libxxhash.so.0")), tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run([script, PARAMD], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, f"{stray} belongs to no package\n")


def test_compose_keeps_its_shards_unexposed_and_its_addresses_agree(compose):
    services = compose["services"]
    for name in SHARDS:
        assert "ports" not in services[name]
        assert all(compose["networks"][each].get("internal") for each in services[name]["networks"])
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        binds = [each["source"] for each in service.get("volumes", []) if each["type"] == "bind"]
        assert all(map(os.path.isfile, binds))

    def address(name, variable):
        return services[name]["environment"][variable].replace("0.0.0.0", name)

    for name in SHARDS:
        assert address(name, "PARAMD_ADVERTISE") == address(name, "PARAMD_LISTEN")
    coordinator = address("shard-0", "PARAMD_LISTEN")
    assert address("shard-1", "PARAMD_COORDINATOR") == coordinator
    assert address("trainer", "PARAMD_ADDRESS") == coordinator
    (scraped,) = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())["scrape_configs"]
    targets = [address(name, "PARAMD_METRICS_LISTEN") for name in SHARDS]
    assert scraped["static_configs"] == [{"targets": targets}]


@pytest.mark.parametrize("name", SHARDS)
def test_the_daemon_starts_with_composes_own_settings(compose, start_shard, name):
    flags = re.findall(r"--([a-z-]+)", subprocess.check_output([PARAMD, "--help"], text=True))
    variables = {"PARAMD_" + flag.upper().replace("-", "_") for flag in flags}
    assert compose["services"][name]["environment"].keys() - variables == {"PARAMD_CREDENTIALS"}

    process, _ = start_shard(name, own_network=True)
    process.terminate()
    assert process.wait(DEADLINE) == 0


@pytest.mark.slow
def test_composes_job_outlasts_killed_shards_and_a_stop(
    compose, container, credentials, start_service, start_shard, tmp_path
):
    services = compose["services"]
    loopback = {
        "PARAMD_LISTEN": "127.0.0.1:0",
        "PARAMD_METRICS_LISTEN": "127.0.0.1:0",
        "PARAMD_ADVERTISE": None,
        "PARAMD_SNAPSHOT_EVERY_SECONDS": "0",  # Only the keepers can then save a killed shard.
    }

    def up():
        first, address = start_shard("shard-0", **loopback)
        second, _ = start_shard("shard-1", **loopback, PARAMD_COORDINATOR=address)
        folder = services["shard-0"]["environment"]["PARAMD_CREDENTIALS"]
        client = {"PARAMD_ADDRESS": address, "PARAMD_CREDENTIALS": folder}
        check = container.command(
            services["shard-0"]["healthcheck"]["test"][1:], client, credentials
        )
        wait_until(lambda: subprocess.run(check, capture_output=True).returncode == 0)
        return [first, second], client

    def steps(client):
        status = container.command(["paramctl", "--json", "status"], client, credentials)
        jobs = json.loads(subprocess.check_output(status))["jobs"]
        return [(job["name"], job["step"]) for job in jobs]

    names = [each for name in SHARDS for each in services[name]["depends_on"] if "keeper" in each]
    keepers = [start_service(name, own_network=True) for name in names]
    wait_until(lambda: len(list(tmp_path.glob("data-*/keeper"))) == len(SHARDS))
    shards, client = up()
    the_error(run("--address", client["PARAMD_ADDRESS"], "--timeout=1", "job", "list"))
    command = trainer_command(services["trainer"]["command"], 5)
    ((volume, target),) = credentials
    (mount,) = services["trainer"]["volumes"]
    assert (mount["source"], mount["target"]) == (volume.name, target)
    assert services["trainer"]["environment"]["PARAMD_CREDENTIALS"] == target
    client["PARAMD_CREDENTIALS"] = str(volume)
    subprocess.run(command, cwd=ROOT, env=os.environ | client, check=True, timeout=DEADLINE)
    for shard in shards:
        # A keeper of the daemon's own would die with its container.
        assert psutil.Process(shard.pid).children() == []
        shard.kill()
        shard.wait(DEADLINE)

    shards, client = up()
    assert steps(client) == [("sine", 5)]
    for processes in (shards, keepers):
        for process in processes:
            process.terminate()
        assert [process.wait(DEADLINE) for process in processes] == [0, 0]

    shards, client = up()
    assert steps(client) == [("sine", 5)]
    # A killed daemon would leave the keeper that it has started.
    for shard in shards:
        shard.terminate()
    assert [shard.wait(DEADLINE) for shard in shards] == [0, 0]


@pytest.mark.slow
def test_the_jobs_trainer_uses_its_secret_and_outlasts_a_restart(tmp_path, monkeypatch):
    pod = JOB["spec"]["template"]["spec"]
    (trainer,) = pod["containers"]
    (secret,) = (volume["name"] for volume in pod["volumes"] if "secret" in volume)
    (mount,) = (each["mountPath"] for each in trainer["volumeMounts"] if each["name"] == secret)
    authority = Authority(tmp_path)
    flags, credentials = authority.daemon_args(), authority.client
    inherited = dict(os.environ)
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(credentials))

    with (
        paramd.LocalCluster(2, daemon_args=flags, credentials=credentials) as cluster,
        contextlib.ExitStack() as stack,
    ):
        here = {"paramd:7070": cluster.address, mount: str(credentials)}
        environment = inherited | {
            each["name"]: here.get(each["value"], each["value"])
            for each in trainer["env"]
            if "value" in each
        }
        command = trainer_command(trainer["command"], 10**6)
        process = stack.enter_context(running(command, cwd=ROOT, env=environment))
        ctl = Paramctl(cluster)

        def is_past(step):
            assert process.poll() is None
            time.sleep(0.1)  # Leaves the cores to the trainer.
            return (job := ctl.job("sine")) and job["step"] > step

        wait_until(lambda: is_past(0), DEADLINE)
        restart_shards(cluster, [0], signal.SIGTERM)
        step = ctl.job("sine")["step"]
        wait_until(lambda: is_past(step + 2), DEADLINE)
