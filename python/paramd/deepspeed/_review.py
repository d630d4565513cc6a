"""Gives each key of a config its verdict, and collects the values that are honoured."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from paramd.deepspeed import _keys
from paramd.deepspeed import _kinds as kinds
from paramd.deepspeed._keys import ROOT, RULES, Block, Choice, Honoured, NoEffect, Rule, Unsupported
from paramd.deepspeed._source import is_comment

AUTO = "auto"
Verdict = Literal["honoured", "no effect", "unknown", "refused"]


class Finding(NamedTuple):
    key: str  # The dotted path, as the config spells it.
    verdict: Verdict
    note: str


class Review:
    """The verdicts on a config's keys. A refused key raises nothing here."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.findings: list[Finding] = []
        self.values: dict[str, Any] = {}  # The keys have their present spelling. Some are AUTO.
        self._spellings: dict[str, str] = {}  # How the config spells each key of `values`.
        self._block("", "", root, ROOT)
        self._check_together()

    def _say(self, key: str, verdict: Verdict, note: str) -> None:
        self.findings.append(Finding(key, verdict, note))

    def _refuse(self, key: str, note: str, value: Any = None) -> None:
        """Replaces any milder verdict on the key. Pass `value` if that is what is wrong."""
        if isinstance(value, str) and _RUNS_ON.search(value):
            note += f". {_QUOTING}"
        self.findings = [x for x in self.findings if x.key != key or x.verdict == "refused"]
        self._say(key, "refused", note)

    def _entries(self, prefix: str, node: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
        """Yields the dotted path, the name and the value of each key that is still to be judged."""
        for name, value in node.items():
            key = prefix + name
            if is_comment(name):
                self._say(key, "no effect", "a comment")
            elif name in ("compute_environment", "deepspeed_config"):
                self._refuse(key, "is from Accelerate's file; give that to --config-file")
            elif isinstance(value, str) and _SETTING_NAMES.intersection(_KEY.findall(value)):
                self._refuse(
                    key,
                    f"its value {value!r} has swallowed another key. Write JSON, not YAML, with "
                    "braces around blocks, commas between keys and quotes around words",
                )
            else:
                yield key, name, value

    def _block(self, prefix: str, home: str, node: dict[str, Any], block: Block) -> None:
        """`prefix` is the block's path as written, and `home` is its present spelling."""
        is_off = "enabled" in block.keys and kinds.word(node.get("enabled")) in ("false", "0")
        for key, name, value in self._entries(prefix, node):
            if is_off and name != "enabled":
                self._ignore(key, value, f"{prefix}enabled is false")
            elif name in block.keys:
                self._key(key, home + name, value, block.keys[name])
            elif block.others and not _nearest(name, block.keys):
                self._ignore(key, value, block.others.note)
            else:
                self._unknown(prefix, name, value, block)

    def _key(self, key: str, path: str, value: Any, rule: Rule) -> None:
        if value is None:
            self._say(key, "no effect", "null counts as absent")
        elif isinstance(rule, Honoured):
            self._honour(key, rule.same_as or path, value, rule)
        elif isinstance(rule, NoEffect):
            self._ignore(key, value, rule.note)
        elif isinstance(rule, Unsupported):
            if _is_on(rule, value):
                self._refuse(key, rule.note, value)
            else:
                self._say(key, "no effect", "asks for nothing that paramd lacks")
        elif isinstance(value, dict) and not value:
            self._say(key, "no effect", "an empty block")
        elif isinstance(value, dict) and isinstance(rule, Choice):
            self._choice(key, value, rule)
        elif isinstance(value, dict) and isinstance(rule, Block):
            self._block(f"{key}.", f"{rule.same_as or path}.", value, rule)
        elif isinstance(rule, Block) and rule.shorthand in rule.keys:
            inner = f"{rule.same_as or path}.{rule.shorthand}"
            self._key(key, inner, value, rule.keys[rule.shorthand])
        else:
            self._refuse(key, f"must be a block in braces, not {value!r}")

    def _honour(self, key: str, path: str, value: Any, rule: Honoured) -> None:
        note = rule.note
        if kinds.word(value) == AUTO and rule.auto_is_default:
            self._say(key, "honoured", f'{note}; "auto" means the default')
            return
        if kinds.word(value) == AUTO and rule.auto:
            value, note = AUTO, f'{note}; "auto" takes the trainer\'s value'
        else:
            try:
                value = rule.kind(value)
            except ValueError as expected:
                self._refuse(key, f"must be {expected}, not {value!r}", value)
                return
        if self.values.setdefault(path, value) != value:
            other = self._spellings[path]
            self._refuse(key, f"contradicts {other}, which sets the same thing; keep one")
            return
        self._spellings[path] = key
        if value == "nvme":
            note = "paramd has no NVMe offload, so this stays in the shards' host memory"
        self._say(key, "honoured", note)

    def _ignore(self, key: str, value: Any, note: str) -> None:
        block, _, name = key.rpartition(".")
        if name in _MAIN_KEYS and block != "autotuning.arg_mappings":
            self._refuse_stray(key)
        elif isinstance(value, dict) and value:
            for inner, _, inner_value in self._entries(f"{key}.", value):
                self._ignore(inner, inner_value, note)
        else:
            self._say(key, "no effect", note)

    def _refuse_stray(self, key: str) -> None:
        self._refuse(key, "belongs at the top level; is a brace misplaced?")

    def _choice(self, key: str, node: dict[str, Any], choice: Choice) -> None:
        written = node.get("type")
        name = next((x for x in choice.types if x.lower() == kinds.word(written)), None)
        if name is None:
            problem = "is missing" if written is None else f"paramd has no {written!r}"
            guess = _nearest(str(written), choice.types)
            hint = f"did you mean {guess}? The" if guess else "the"
            types = ", ".join(choice.types)
            self._refuse(f"{key}.type", f"{problem}; {hint} types are {types}", written)
            rest = {inner: value for inner, value in node.items() if inner != "type"}
            for inner, _, value in self._entries(f"{key}.", rest):
                self._ignore(inner, value, f"{key}.type is refused")
            return
        keys = {
            "type": Honoured(lambda _: name, _TYPE_NOTES.get(name, f"DeepSpeed's {name}")),
            "params": Block(choice.types[name], is_strict=True),
            **choice.keys,
        }
        self._block(f"{key}.", f"{key}.", node, Block(keys))
        judged = {finding.key for finding in self.findings if finding.verdict != "no effect"}
        for parameter in choice.required.get(name, ()):
            if (path := f"{key}.params.{parameter}") not in judged:
                self._refuse(path, f"is missing, and {name} needs it")

    def _unknown(self, prefix: str, name: str, value: Any, block: Block) -> None:
        key = prefix + name
        guess = _intended_path(prefix, name, block.keys)
        if guess == key and "." in name:
            note = "a dotted name is no key; write it as blocks in braces"
        elif guess == key:
            note = f"this type of {prefix.partition('.')[0]} does not take it"
        elif guess:
            note = f"not a DeepSpeed key; did you mean {guess}?"
        else:
            note = "not a DeepSpeed key"
        # Beside an optimizer's or a scheduler's type, any block is likely its parameters.
        is_params = "params" in block.keys and isinstance(value, dict)
        matters = guess and (guess not in RULES or _changes_results(RULES[guess], value))
        if block.is_strict or is_params or matters:
            self._refuse(key, note)
            return
        self._say(key, "unknown", note)
        if isinstance(value, dict):
            for inner, inner_name, _ in self._entries(f"{key}.", value):
                if inner_name in _MAIN_KEYS:
                    self._refuse_stray(inner)

    def _check_together(self) -> None:
        def refuse(path: str, note: str) -> None:
            self._refuse(self._spellings[path], note)

        get = self.values.get
        if get("fp16.enabled") is True and get("bf16.enabled") is True:
            refuse("bf16.enabled", "fp16 is enabled too; choose one")
        autocast_dtype = get("torch_autocast.dtype")
        if get("torch_autocast.enabled") and autocast_dtype not in ("float16", "bfloat16"):
            refuse("torch_autocast.enabled", 'needs torch_autocast.dtype, "bf16" or "fp16"')
        if get("optimizer.params.nesterov") and not get("optimizer.params.momentum"):
            refuse("optimizer.params.nesterov", "needs a momentum")
        per_rank = 1
        for path in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
            per_rank *= value if isinstance(value := get(path), int) else 1
        if isinstance(batch := get("train_batch_size"), int) and batch % per_rank:
            refuse(
                "train_batch_size",
                f"{batch} is no multiple of train_micro_batch_size_per_gpu times "
                f"gradient_accumulation_steps, which is {per_rank}",
            )


def _is_on(rule: Unsupported, value: Any) -> bool:
    try:
        return value is not None and kinds.word(value) != AUTO and rule.is_on(value)
    except ValueError:
        return True


def _changes_results(rule: Rule, value: Any) -> bool:
    """Whether ignoring `value` under this rule could change what is trained."""
    if isinstance(rule, Honoured):
        return rule.changes_results
    if isinstance(rule, Unsupported):
        return _is_on(rule, value)
    if isinstance(rule, Block):
        inner = value if isinstance(value, dict) else {rule.shorthand: value}
        return any(
            _changes_results(rule.keys[name], inner_value)
            for written, inner_value in inner.items()
            if (name := _nearest(written, rule.keys))
        )
    return isinstance(rule, Choice)


def _nearest(name: str, choices: Iterable[str]) -> str | None:
    by_letters = {_letters(choice): choice for choice in choices}
    letters = _letters(name)
    # One wrong letter in four is a slip. In a longer name, that share makes another word.
    cutoff = 0.75 if len(letters) <= 4 else 0.8
    matches = difflib.get_close_matches(letters, by_letters, n=1, cutoff=cutoff)
    return by_letters[matches[0]] if matches else None


def _intended_path(prefix: str, name: str, siblings: Iterable[str]) -> str | None:
    """Finds a key with this name in another block, or else a sibling that is spelt alike."""
    if prefix + name in RULES and "." in name:
        return prefix + name
    if name in _HOMES:
        return prefix + name if prefix + name in RULES else _HOMES[name]
    sibling = _nearest(name, siblings)
    return None if sibling is None else prefix + sibling


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


# In Hjson a value without quotes runs to the end of its line. It can take in a comma, a comment or
# the next key, which would be lost without a word if the value is one that paramd ignores.
_RUNS_ON = re.compile(r"[,#\u2018-\u201e]|/[/*]")
_KEY = re.compile(r"""(?:["',\s]|^(?=\w+:\s))(\w+)["']?\s*:""")
_SETTING_NAMES = {"type", "params"} | {
    path.rpartition(".")[2] for path, rule in _keys.walk() if not isinstance(rule, NoEffect)
}
_QUOTING = (
    "Put words in straight double quotes, and write true, false, null and numbers as JSON does"
)
# A misplaced brace can bury one of these keys in a block that is ignored.
_MAIN_KEYS = {"fp16", "bf16", "zero_optimization"} | {
    name for name, rule in ROOT.keys.items() if isinstance(rule, Honoured | Choice)
}
_TYPE_NOTES = {
    "Adam": "AdamW, as in DeepSpeed, unless adam_w_mode is false",
    "OneCycle": "DeepSpeed's OneCycle, which also sets the betas unless cycle_momentum is false",
}
# These names say nothing about which block they belong in.
_COMMON_NAMES = ("device", "dtype", "enabled", "ratio", "stages")
_HOMES = {
    name: path
    for path in sorted(RULES, key=lambda path: -path.count("."))
    if (name := path.rpartition(".")[2]) not in _COMMON_NAMES
} | _keys.SYNONYMS
