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
    "comments": "/* ours */\n" + TEXT.replace("24,", "24, // größe").replace("true", "true # on"),
    "trailing commas": TEXT.replace("1000", "1000,").replace("0.95", "0.95,"),
    "single quotes": TEXT.replace('"', "'"),
    "hjson": TEXT.replace('"', "").replace(",\n", "\n"),
    "no commas": TEXT.replace(",\n", "\n"),
    "no outer braces": TEXT.strip()[1:-1],
    "numbers as text": TEXT.replace("0.0003", '"3e-4"').replace("24", '" 24 "'),
    "other case": TEXT.replace('"Adam"', '"ADAM"').replace('"cpu"', '"CPU"'),
    "repeat": TEXT.replace("{", '{"gradient_clipping": 0.5, "_note": "a", "_note": "stage: 3",', 1),
    "colon in a name": TEXT.replace(
        "{", '{"wandb": {"project": "runs: big", "group": "lr:1e-5"},', 1
    ),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_forms_of_one_file_mean_the_same(saved, content):
    assert Config.read(saved(content)).values == VALUES


FAULTS = {
    "empty": (" \n", "has no keys"),
    "only comments": ("# nothing\n", "has no keys"),
    "list": ("[1, 2]", "a DeepSpeed config has the form"),
    "utf-16": (TEXT.encode("utf-16"), "save it as UTF-8"),
    "utf-16 without a mark": (TEXT.encode("utf-16-le"), "in UTF-8"),
    "latin-1 comment": (f"# größe\n{TEXT}".encode("latin-1"), "save it as UTF-8"),
    "no-break space": (TEXT.replace(' "stage', '\xa0"stage'), "xa0.*plain spaces"),
    "cut short": (TEXT.rstrip()[:-1], ":22: .*closing bracket is missing"),
    "markdown fence": (f"```json\n{TEXT}```", ":2: .*outside the outermost braces"),
    "extra brace": (TEXT.replace("true\n", "true}\n"), "one closing brace too"),
    "open comment": (TEXT + "/* old", "comment .* never closed"),
    "open string": (TEXT.replace('"Adam"', '"Adam'), ":9: a string lacks its closing"),
    "no value": (TEXT.replace("0.5", ""), ":4: a value is missing"),
    "huge": (TEXT.replace("0.5", "1e999"), "infinity"),
    "decimal comma": (TEXT.replace("0.5", "0,5"), ":4: .*0,5"),
    "curly key": (TEXT.replace('"stage"', "\u201cstage\u201d"), "stage.*straight quotes"),
    "curly value": (TEXT.replace('"cpu"', "\u201ccpu\u201d"), "device: .*straight double quotes"),
    "python's repr": (repr(json.loads(TEXT)), ":1: .*a word lacks its quotes"),
    "python's False": ('{"amp": {\n"enabled": False,\n}}', "amp.enabled: .*false, null"),
    "bare word and comma": (TEXT.replace('"Adam"', "Adam"), "type: .*'Adam,'.*double quotes"),
    "bare word and comment": (TEXT.replace('"cpu"', "cpu // or nvme"), "device: .*double quotes"),
    "swallowed key": (
        '{\n"steps_per_print": 1 "gradient_clipping": 0\n}',
        "steps_per_print: .* swallowed another key",
    ),
    "swallowed by True": ('{\n"dump_state": True, "fp16": true\n}', "dump_state: .* swallowed"),
    "yaml": ("fp16:\n  enabled: true\n", "fp16: .*not YAML"),
    "accelerate's yaml": ("deepspeed_config:\n  zero_stage: 3\n", "--config-file"),
    "deep": ("[" * 5000, "recursion"),
    "repeat that differs": (
        TEXT.replace("{", '{"gradient_clipping": 2,', 1),
        "gradient_clipping is given twice, as 2 and as 0.5; keep one",
    ),
    **{
        f"value {value}": (TEXT.replace("0.5", value), "gradient_clipping: must be a")
        for value in ("NaN", "Infinity", '"n/a"', '""', '"auto."', "true", "-1", "[1]", "{}")
    },
}


@pytest.mark.parametrize(("content", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_named_with_their_file(saved, content, message):
    with pytest.raises(paramd.Error, match=f"(?s)ds.json.*{message}"):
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
    assert not report["ok"] and "ds.json:\n  optimizer.type" in report["error"]


def test_check_fails_on_an_unreadable_file_but_not_an_unknown_key(saved, capsys, tmp_path):
    assert main(["check", str(tmp_path)]) == 1
    assert "Is a directory" in json.loads(capsys.readouterr().out)["error"]
    assert main(["check", str(saved('{"remarks": 1, "train_batch_size": "auto"}'))]) == 0
