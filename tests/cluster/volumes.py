"""Stands in for a storage driver, and for the kubelet's volume plugins."""

import base64
import os
import tempfile
from pathlib import Path

from .api import NotYetError


def provision(api, folder):
    """Offers each new claim an empty directory. The real controller binds the two."""
    for claim in api.list("persistentvolumeclaims"):
        path = folder / claim["metadata"]["uid"]
        if not path.exists():
            path.mkdir(parents=True)
            spec = {
                "hostPath": {"path": str(path)},
                "accessModes": claim["spec"]["accessModes"],
                "capacity": claim["spec"]["resources"]["requests"],
                "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            }
            api.create("persistentvolumes", None, {"metadata": {"name": path.name}, "spec": spec})


class Volumes:
    """One pod's. All belong to root, so only its fsGroup lets a container use them."""

    def __init__(self, api, pod, folder):
        self._api = api
        self._namespace = pod["metadata"]["namespace"]
        self._volumes = pod["spec"].get("volumes", [])
        self._group = pod["spec"]["securityContext"].get("fsGroup", 0)
        self._folder = folder
        self._written = {}

    def set_up(self):
        """Returns their directories by name."""
        self.refresh()
        return {volume["name"]: self._directory(volume) for volume in self._volumes}

    def refresh(self):
        """Brings the files of Secrets up to date."""
        for volume in self._volumes:
            if secret := volume.get("secret"):
                sources = [secret | {"name": secret["secretName"]}]
                self._project(volume["name"], sources, secret["defaultMode"])
            elif projected := volume.get("projected"):
                sources = [source["secret"] for source in projected["sources"]]
                self._project(volume["name"], sources, projected["defaultMode"])

    def _directory(self, volume):
        if "hostPath" in volume:
            return Path(volume["hostPath"]["path"])
        if "secret" in volume or "projected" in volume:
            return self._folder / volume["name"]
        if "emptyDir" in volume:
            path = self._folder / volume["name"]
            path.mkdir(parents=True, exist_ok=True)
        else:
            name = volume["persistentVolumeClaim"]["claimName"]
            claim = self._api.require("persistentvolumeclaims", self._namespace, name)
            if claim["status"]["phase"] != "Bound":
                raise NotYetError(f"{name} is not bound")
            bound = self._api.get("persistentvolumes", None, claim["spec"]["volumeName"])
            path = Path(bound["spec"]["hostPath"]["path"])
        os.chown(path, 0, self._group)
        path.chmod(0o2770)
        return path

    def _project(self, name, sources, mode):
        files = {}
        for source in sources:
            data = self._api.require("secrets", self._namespace, source["name"])["data"]
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                files[item["path"]] = base64.b64decode(data[item["key"]])
        if files == self._written.get(name):
            return
        # As the kubelet does, all files change at once by way of one link.
        path = self._folder / name
        path.mkdir(parents=True, exist_ok=True)
        version = Path(tempfile.mkdtemp(prefix="..", dir=path))
        for folder in (path, version):
            folder.chmod(0o755)
        for file, content in files.items():
            (version / file).write_bytes(content)
            os.chown(version / file, 0, self._group)
            (version / file).chmod(mode)
            if not (path / file).is_symlink():
                (path / file).symlink_to(f"..data/{file}")
        (path / "..next").symlink_to(version.name)
        (path / "..next").replace(path / "..data")
        self._written[name] = files
