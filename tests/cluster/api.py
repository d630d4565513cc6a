"""A small client of the Kubernetes API."""

import base64
import contextlib
import http.client
import json
import ssl
import threading

from .tools import DEADLINE, run

PORT = 6443
_GROUPS = {
    "cronjobs": "batch",
    "jobs": "batch",
    "endpointslices": "discovery.k8s.io",
    "poddisruptionbudgets": "policy",
    "statefulsets": "apps",
}


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


class NotYetError(Exception):
    """Something that a pod refers to is missing, so the kubelet would try again."""


@contextlib.contextmanager
def ignoring_stale():
    """For a change to an object that may have gone, or given its name to another, meanwhile."""
    try:
        yield
    except ApiError as error:
        if error.status not in (404, 409) and "metadata.uid" not in str(error):
            raise


def _path(kind, namespace, name=None):
    start = f"/apis/{_GROUPS[kind]}/v1" if kind in _GROUPS else "/api/v1"
    return "/".join(filter(None, [start, namespace and f"namespaces/{namespace}", kind, name]))


class Api:
    """Kinds are plural, as in a path. A name may go on to a subresource."""

    def __init__(self, folder, token):
        self._token = token
        self._local = threading.local()
        self._authority = folder / "apiserver.crt"
        self.kubeconfig = folder / "kubeconfig"
        self.environment = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(folder)}
        server = {
            "server": f"https://127.0.0.1:{PORT}",
            "certificate-authority": str(self._authority),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def request(self, method, path, body=None):
        content = "merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": f"application/{content}",
        }
        # Each thread keeps a connection, unless a call on it was interrupted.
        connection = vars(self._local).pop("connection", None) or http.client.HTTPSConnection(
            "127.0.0.1",
            PORT,
            timeout=DEADLINE,
            context=ssl.create_default_context(cafile=self._authority),
        )
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
        except (ConnectionError, ssl.SSLEOFError):
            connection.close()  # The server drops idle ones. The next request reconnects.
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
        text = response.read().decode()
        self._local.connection = connection
        if response.status >= 300:
            raise ApiError(response.status, text)
        return text

    def get(self, kind, namespace, name):
        """None if there is no such object."""
        try:
            return json.loads(self.request("GET", _path(kind, namespace, name)))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def require(self, kind, namespace, name):
        if found := self.get(kind, namespace, name):
            return found
        raise NotYetError(f"{kind}/{name} is missing")

    def list(self, kind, namespace=None):
        return json.loads(self.request("GET", _path(kind, namespace)))["items"]

    def create(self, kind, namespace, body, name=None):
        return json.loads(self.request("POST", _path(kind, namespace, name), body))

    def patch(self, kind, namespace, name, body):
        self.request("PATCH", _path(kind, namespace, name), body)

    def delete(self, kind, namespace, name, **options):
        self.request("DELETE", _path(kind, namespace, name), options or None)

    def secret(self, namespace, name):
        """Its decoded data, or None."""
        secret = self.get("secrets", namespace, name)
        return secret and {k: base64.b64decode(v).decode() for k, v in secret["data"].items()}

    def create_secret(self, namespace, name, data):
        self.create("secrets", namespace, {"metadata": {"name": name}, "stringData": data})

    def kubectl(self, *words, input=""):
        return run("kubectl", *words, env=self.environment, input=input)
