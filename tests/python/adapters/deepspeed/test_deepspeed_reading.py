"""Configs as people write and save them."""

import base64
import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import paramd
from paramd.deepspeed.__main__ import main
from paramd.deepspeed._config import Config

DATA = Path(__file__).parents[3] / "data" / "deepspeed"
TEXT = (DATA / "literal.json").read_text()
VALUES = {
    "train_batch_size": 24,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.5,
    "bf16.enabled": True,
    "optimizer.type": "Adam",
    "optimizer.params.lr": 3e-4,
    "optimizer.params.betas": (0.8, 0.95),
    "optimizer.params.adam_w_mode": False,
    "zero_optimization.stage": 2,
    "zero_optimization.offload_optimizer.device": "cpu",
}


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        path = tmp_path / "ds.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


SOURCES = {
    "path": DATA / "literal.json",
    "path as text": str(DATA / "literal.json"),
    "dict": json.loads(TEXT),
    "text": TEXT,
    "base64": base64.urlsafe_b64encode(f"# ???>>>\n{TEXT}".encode()).decode(),
    "base64 without padding": base64.urlsafe_b64encode(TEXT.encode()).decode().rstrip("="),
    "by hand": DATA / "handwritten.conf",
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_every_kind_of_source(source):
    before = copy.deepcopy(source)
    config = Config.read(source)
    assert (config.values, config.stage) == (VALUES, 2)
    assert "unknown" not in {finding.verdict for finding in config.findings}
    assert source == before


FORMS = {
    "bom and crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": "// first\r" + TEXT.replace("\n", "\r"),
    "utf-16": TEXT.encode("utf-16"),
    "latin-1 comment": f"# größe\n{TEXT}".encode("latin-1"),
    "no-break spaces": TEXT.replace("  ", "\N{NO-BREAK SPACE}" * 2),
    "python's repr": repr(json.loads(TEXT)),
    "no quotes": TEXT.replace('"', ""),
    "no quotes, one line": json.dumps(json.loads(TEXT)).replace('"', ""),
    "no commas": TEXT.replace(",\n", "\n"),
    "no outer braces": TEXT.strip()[1:-1],
    "comment after a bare word": TEXT.replace('"cpu"', "cpu // or nvme"),
    "numbers as text": TEXT.replace("0.0003", '"3e-4"').replace("24", '" 24 "'),
    "other case": TEXT.replace('"Adam"', '"ADAM"').replace('"cpu"', '"CPU"'),
    "repeat": TEXT.replace("{", '{"gradient_clipping": 0.5, "steps_per_print": 1,', 1),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_forms_of_one_file_mean_the_same(saved, content):
    assert Config.read(saved(content)).values == VALUES


FAULTS = {
    "empty": (" \n", "ds.json is empty"),
    "only comments": ("# nothing\n", "ds.json is empty"),
    "list": ("[1, 2]", "ds.json:1: a DeepSpeed config has the form"),
    "cut short": (TEXT.rstrip()[:-1], r"ds.json:\d+: .*closing bracket missing"),
    "markdown fence": (f"```json\n{TEXT}```", "ds.json:2: .*outside the outermost braces"),
    "extra brace": (TEXT.replace("true\n", "true}\n"), r"ds.json:\d+: .*one closing brace too"),
    "open comment": (TEXT + "/* old", "comment .* never closed"),
    "open string": (TEXT.replace('"Adam"', '"Adam'), "ds.json:9: a string lacks its closing"),
    "no value": (TEXT.replace("0.5", ""), "ds.json:4: a value is missing"),
    "huge": (TEXT.replace("0.5", "1e999"), "ds.json:4: this number is too large"),
    "decimal comma": (TEXT.replace("0.5", "0,5"), "ds.json:4: "),
    "curly quotes": (TEXT.replace('"stage"', "\u201cstage\u201d"), "ds.json:17: .*straight quotes"),
    "swallowed key": (
        '{\n"steps_per_print": 1 "gradient_clipping": 0\n}',
        "ds.json:2: a comma, a brace or quotes are missing",
    ),
    "yaml": ("fp16:\n  enabled: true\n", "ds.json:1: fp16: must be true or false"),
    "deep": ("[" * 5000, "nested too deeply"),
    "repeat that differs": (
        TEXT.replace("{", '{"gradient_clipping": 2,', 1),
        "ds.json:4: gradient_clipping: line 1 gives it another value",
    ),
    **{
        f"value {value}": (TEXT.replace("0.5", value), "ds.json:4: gradient_clipping: must be a")
        for value in ("NaN", "Infinity", '"n/a"', '""', '"auto."', "true", "-1", "[1]", "{}")
    },
}


@pytest.mark.parametrize(("content", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_named_with_their_line(saved, content, message):
    with pytest.raises(paramd.Error, match=message):
        Config.read(saved(content))


@pytest.mark.parametrize("name", ["ds_config.json", "configs/zero3", "abcd", "größe.json"])
def test_mistyped_path_is_not_taken_for_base64(name):
    with pytest.raises(paramd.Error, match=f"{name}: No such file"):
        Config.read(name)


def test_config_survives_pickling_and_copying():
    config = Config.read(DATA / "auto.json")
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config


def test_check_prints_every_key_as_json():
    command = [sys.executable, "-m", "paramd.deepspeed", "check", DATA / "literal.json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["ok"], report["stage"], report["values"]["gradient_clipping"]) == (True, 2, 0.5)
    verdicts = {entry["key"]: entry["verdict"] for entry in report["keys"]}
    assert verdicts == dict.fromkeys(VALUES, "honoured") | {"steps_per_print": "no effect"}


def test_check_explains_the_other_keys_of_a_refused_file(saved, capsys):
    assert main(["check", str(saved(TEXT.replace("Adam", "Lamb")))]) == 1
    report = json.loads(capsys.readouterr().out)
    verdicts = {entry["key"]: entry["verdict"] for entry in report["keys"]}
    assert (verdicts["optimizer.type"], verdicts["bf16.enabled"]) == ("refused", "honoured")
    assert not report["ok"] and "ds.json:9: optimizer.type" in report["error"]


def test_check_fails_on_an_unreadable_file_but_not_an_unknown_key(saved, capsys, tmp_path):
    assert main(["check", str(tmp_path)]) == 1
    assert "Is a directory" in json.loads(capsys.readouterr().out)["error"]
    assert main(["check", str(saved('{"remarks": 1, "train_batch_size": "auto"}'))]) == 0
