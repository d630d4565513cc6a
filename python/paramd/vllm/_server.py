"""Calls the development endpoints of a vLLM server."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import urllib.error
import urllib.request
from typing import Any

from paramd._native import Error

BACKEND = "paramd"


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"the server's URL must begin with http:// or https://, not {url!r}")
        self._url, self._timeout = url.rstrip("/"), timeout

    def check_backend(self) -> None:
        info = self._call("server_info?config_format=json", None)
        if not pulls(info["vllm_config"]):
            raise Error(
                f"vLLM at {self._url} does not pull from paramd; start it with "
                f"""--weight-transfer-config '{{"backend": "{BACKEND}"}}'"""
            )

    def post(self, path: str, **fields: Any) -> None:
        self._call(path, json.dumps(fields).encode())

    def _call(self, path: str, body: bytes | None) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/{path}", body, headers)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.NOT_FOUND:
                raise Error(
                    f"{request.full_url} does not exist; give vLLM's URL without /v1, and start it "
                    "with VLLM_SERVER_DEV_MODE=1"
                ) from None
            raise Error(f"vLLM at {self._url} failed in /{path}: {_reason(error)}") from None
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise Error(f"vLLM at {self._url} did not answer /{path}: {error}") from None


def pulls(vllm_config: dict[str, Any]) -> bool:
    """Whether the server that has described itself so has paramd's engine."""
    return (vllm_config.get("weight_transfer_config") or {}).get("backend") == BACKEND


def unfinished_update(job: str) -> str:
    """The engine's refusal, which a caller for the same job recognises."""
    return f"job '{job}' is being pulled; if that caller has died, POST /finish_weight_update"


def _reason(error: urllib.error.HTTPError) -> str:
    text = error.read().decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        text = json.loads(text)["error"]["message"]
    # vLLM wraps a worker's error in a pointer to a stack trace that the caller does not have.
    wrapped = re.search(r"failed with error '(.*)', please check", text, re.DOTALL)
    return wrapped[1] if wrapped else text or str(error)
