"""The real etcd, API server and controller manager, on the loopback of the tests' namespace."""

import contextlib
import secrets

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from .api import PORT, Api, ApiError
from .network import SERVICES
from .tools import spawn, wait_until

CONTROLLERS = [
    "cronjob-controller",
    "disruption-controller",
    "endpointslice-controller",
    "garbage-collector-controller",
    "job-controller",
    "node-lifecycle-controller",  # The taint controller needs an index that this one makes.
    "persistentvolume-binder-controller",
    "persistentvolumeclaim-protection-controller",
    "pod-garbage-collector-controller",
    "serviceaccount-controller",
    "statefulset-controller",
    "taint-eviction-controller",
]


@contextlib.contextmanager
def control_plane(folder):
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    signing_key = folder / "service-accounts.key"
    signing_key.write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    api = Api(folder, token)
    with contextlib.ExitStack() as stack:
        processes = {}

        def start(name, *flags):
            processes[name] = stack.enter_context(spawn(name, *flags, log=folder / f"{name}.log"))
            stack.callback(processes[name].kill)

        def answers(path):
            for name, process in processes.items():
                assert process.poll() is None, (folder / f"{name}.log").read_text()[-2000:]
            with contextlib.suppress(OSError, ApiError):
                return api.request("GET", path)

        start("etcd", f"--data-dir={folder / 'etcd'}")
        start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={PORT}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-cluster-ip-range={SERVICES}",
            "--service-account-issuer=test",
            f"--service-account-key-file={signing_key}",
            f"--service-account-signing-key-file={signing_key}",
        )
        wait_until(lambda: answers("/readyz"), "the API server")
        start(
            "kube-controller-manager",
            f"--kubeconfig={api.kubeconfig}",
            f"--controllers={','.join(CONTROLLERS)}",
            "--leader-elect=false",
            "--secure-port=0",
            "--node-startup-grace-period=24h",  # The stand-ins send no heartbeats.
            "--pvclaimbinder-sync-period=1s",
            f"--flex-volume-plugin-dir={folder / 'plugins'}",  # It would make one under /usr.
        )
        wait_until(
            lambda: answers("/api/v1/namespaces/default/serviceaccounts/default"), "the controllers"
        )
        yield api


def create_namespace(api, name, level="restricted"):
    # Only pods are refused. For the objects that make pods, there is a warning.
    labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
    api.create("namespaces", None, {"metadata": {"name": name, "labels": labels}})
    wait_until(lambda: api.get("serviceaccounts", name, "default"), "the service account")
    return name
