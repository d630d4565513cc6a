"""A DeepSpeed config of which no key is refused."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paramd._native import Error
from paramd.deepspeed._keys import OPTIMIZER_DEVICE, WEIGHTS_DEVICE
from paramd.deepspeed._review import Finding, Review
from paramd.deepspeed._settings import Given, Resolver, Settings
from paramd.deepspeed._source import Source, name_of, read

_logger = logging.getLogger("paramd")


@dataclass(frozen=True)
class Config:
    name: str
    findings: tuple[Finding, ...] = field(repr=False)
    values: Mapping[str, Any]  # The honoured keys' values, by dotted path. Some are "auto".

    @classmethod
    def read(cls, source: Source, name: str | None = None) -> Config:
        """Takes a dict, a path, or the text itself, plain or in URL-safe base64.

        Raises paramd.Error if it is unreadable, or with every key that is refused. Give the
        file's `name` with a dict that was read from a file, so that messages can point to it.
        """
        return cls.from_review(name or name_of(source), Review(read(source)))

    @classmethod
    def from_review(cls, name: str, review: Review) -> Config:
        if refusals := [f"{x.key}: {x.note}" for x in review.findings if x.verdict == "refused"]:
            raise Error("\n  ".join([f"paramd cannot follow {name}:", *refusals]))
        return cls(name, tuple(review.findings), review.values)

    @property
    def stage(self) -> int:
        return int(self.values.get("zero_optimization.stage", 0))

    def log(self) -> None:
        """Warns of every key that paramd does not follow as it is written."""
        devices = (WEIGHTS_DEVICE, OPTIMIZER_DEVICE)
        if on_nvme := [path for path in devices if self.values.get(path) == "nvme"]:
            _logger.warning(
                "%s: paramd has no NVMe offload, so the shards need host memory for %s",
                self.name,
                " and ".join(path.split(".")[1] for path in on_nvme),
            )
        for key, verdict, note in self.findings:
            if verdict == "unknown":
                _logger.warning("%s: ignoring %s: %s", self.name, key, note)
        if idle := [finding.key for finding in self.findings if finding.verdict == "no effect"]:
            _logger.warning("%s: without effect in paramd: %s", self.name, _by_block(idle))

    def resolve(self, given: Given) -> Settings:
        """Fills in "auto". Raises paramd.Error with every value that contradicts `given`.

        An "auto" that `given` leaves open in the optimizer or the scheduler is an error only when
        that is built.
        """
        return Resolver(self.name, self.values, given).settings()


def _by_block(keys: list[str]) -> str:
    """Names each top-level block once, as in "a, b.{c, d}"."""
    blocks: dict[str, list[str]] = {}
    for key in keys:
        block, _, rest = key.partition(".")
        blocks.setdefault(block, []).append(rest)
    return ", ".join(
        f"{block}.{{{', '.join(inner)}}}" if len(inner) > 1 else f"{block}.{inner[0]}".rstrip(".")
        for block, inner in blocks.items()
    )
