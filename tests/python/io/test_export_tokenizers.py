"""Which tokenizer an export gets, and what it says if it has none."""

import copy
import shutil

import huggingface_hub
import pytest
import torch
import transformers as hf

import paramd
from exported import PROMPT, assert_pipeline_is, contents, pretrained, word_tokenizer
from language_models import llama, train
from support import adamw, assert_equal, mlp, sgd

TEMPLATES = {"default": "{{ messages[0].content }}", "tools": "tools"}


def test_a_given_tokenizer_is_stored_once_and_no_trainer_sees_it(attach, ctl, cluster, tmp_path):
    model, tokenizer = pretrained(tmp_path / "base"), word_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = TEMPLATES
    tokenizer(PROMPT, truncation=True, max_length=2, padding="max_length")
    model.resize_token_embeddings(102, mean_resizing=False)
    plain, optimizer = copy.deepcopy(model), adamw(model)
    job = attach(model, optimizer, tokenizer=tokenizer)
    train(model, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    job.snapshot("one")

    assert ctl.json("export", job.name, tmp_path / "out", "--snapshot=one")["notes"] == []
    loaded = assert_pipeline_is(tmp_path / "out", model)
    assert (loaded.encode("<new>"), loaded.chat_template) == ([101], TEMPLATES)
    tokenizer(PROMPT)
    job.export(tmp_path / "own")
    assert contents(tmp_path / "own") == contents(tmp_path / "out")

    status = ctl.job(job.name)
    assert (status["tensors"], status["elements"]) == (
        len(list(plain.parameters())),
        plain.num_parameters(),
    )
    assert_equal(attach(plain, resume=True).state_dict(), job.state_dict())
    stored = contents(cluster.data_dir / "snapshots/jobs" / job.name)
    holders = [name for name, data in stored.items() if b"WordLevel" in data]
    assert [name.split("/")[0] for name in holders] == ["files"]


def test_binary_files_survive_growth_a_restore_a_fork_and_a_copy(attach, ctl, tmp_path):
    files = {"spiece.model": bytes(range(256)) * 5000, "merges.txt": b""}
    (tmp_path / "given").mkdir()
    for name, data in files.items():
        (tmp_path / "given" / name).write_bytes(data)

    def assert_exported(name, folder):
        ctl.text("export", name, tmp_path / folder)
        assert contents(tmp_path / folder).items() > files.items()

    def grow(model, optimizer):
        model.added = torch.nn.Parameter(torch.ones(3))
        optimizer.add_param_group({"params": [model.added]})

    model = mlp()
    optimizer = sgd(model)
    job = attach(model, optimizer, tokenizer=tmp_path / "given")
    job.snapshot("small")
    grow(model, optimizer)
    model.added.sum().backward()
    optimizer.step()
    job.snapshot("grown")
    expected = job.state_dict()
    assert_exported(job.name, "grown")
    job.fork(f"{job.name}-fork")
    assert_exported(f"{job.name}-fork", "forked")
    job.restore("small")
    assert_exported(job.name, "restored")

    ctl.text("snapshot", "copy", job.name, "grown", tmp_path / "copy")
    model = mlp()
    grow(model, optimizer := sgd(model))
    heir = attach(model, optimizer, name=f"{job.name}-heir", weights=tmp_path / "copy")
    assert_equal(heir.state_dict(), expected)
    assert_exported(heir.name, "inherited")


def test_the_hub_cache_has_the_tokenizer(attach, ctl, tmp_path, monkeypatch):
    model = pretrained(tmp_path / "hub/models--team--tiny/snapshots" / ("a" * 40))
    model.config.name_or_path = "team/tiny"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    job = attach(model)
    shutil.rmtree(tmp_path / "hub")
    assert "the tokenizer of 'team/tiny@aaaaaaaa'" in ctl.text("export", job.name, tmp_path)
    assert_pipeline_is(tmp_path, model)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("resized", "resized from 101 to 104"),
        ("no vocabulary", "none was found beside"),
        ("too large", "it has 200 tokens, but the model has only 101"),
        ("not pretrained", "was not loaded with one"),
    ],
)
def test_a_tokenizer_in_doubt_is_left_out(attach, ctl, tmp_path, caplog, fault, reason):
    model = llama() if fault == "not pretrained" else pretrained(tmp_path / "base")
    if fault == "resized":
        model.resize_token_embeddings(104, mean_resizing=False)
    if fault == "no vocabulary":
        (tmp_path / "base/tokenizer.json").unlink()
    if fault == "too large":
        word_tokenizer(200).save_pretrained(tmp_path / "base")
    job = attach(model)
    job.export(tmp_path / "out")
    assert reason in caplog.text
    assert reason in ctl.text("export", job.name, tmp_path / "out")
    assert not list(tmp_path.glob("out/token*"))


def test_another_tokenizer_can_be_given_to_an_export(attach, ctl, tmp_path):
    model = llama()
    job, out = attach(model), tmp_path / "out"
    word_tokenizer().save_pretrained(tmp_path / "right")
    word_tokenizer(200).save_pretrained(tmp_path / "wrong")
    out.mkdir()
    (out / "chat_template.jinja").write_text("an earlier tokenizer's")
    ctl.text("export", job.name, out, "--tokenizer", tmp_path / "right")
    assert assert_pipeline_is(out, model).chat_template is None
    earlier = contents(out)
    assert "200 tokens" in ctl.error("export", job.name, out, "--tokenizer", tmp_path / "wrong")
    assert "not a folder with" in ctl.error("export", job.name, out, "--tokenizer", tmp_path / "x")
    (tmp_path / "right/tokenizer.json").write_text('{"model": {"vocab": {"a"')
    with pytest.raises(paramd.Error, match="not valid JSON"):
        job.export(out, tokenizer=tmp_path / "right")
    with pytest.raises(TypeError, match="tokenizer must be"):
        job.export(out, tokenizer=3)
    assert contents(out) == earlier


def test_a_guess_never_replaces_the_tokenizer_that_the_script_saved(attach, tmp_path, caplog):
    job, own = attach(pretrained(tmp_path / "base")), word_tokenizer()
    own.chat_template = "own"
    own.save_pretrained(tmp_path / "out")
    job.export(tmp_path / "out")
    assert "The tokenizer in the folder stays" in caplog.text
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "own"


@pytest.mark.parametrize("first", [False, "same", "other"])
def test_a_job_is_resumed_whichever_tokenizer_it_has(attach, tmp_path, caplog, first):
    model, tokenizer = llama(), word_tokenizer()
    attach(copy.deepcopy(model), tokenizer=first and tokenizer).close()
    if first == "other":
        tokenizer.chat_template = "changed"
    attach(model, tokenizer=tokenizer).export(tmp_path)
    assert ("keeps the tokenizer" in caplog.text) == (first == "other")
    assert hf.AutoTokenizer.from_pretrained(tmp_path).chat_template == tokenizer.chat_template


def test_a_tokenizer_that_cannot_be_saved_does_not_prevent_training(attach, ctl, tmp_path):
    class Broken:
        def save_pretrained(self, folder):
            raise NotImplementedError("no files")

    job = attach(llama(), tokenizer=Broken())
    job.export(tmp_path)
    assert "Broken could not be saved" in ctl.text("export", job.name, tmp_path)


@pytest.mark.parametrize("path", ["../escaped", "/absolute", "a/../../b", ".hidden", "a//b"])
def test_a_files_name_cannot_leave_the_folder(attach, tmp_path, monkeypatch, path):
    job = attach(mlp())
    monkeypatch.setattr("paramd._io.exports.files_of", lambda _: {path: b"x"})
    with pytest.raises(paramd.Error, match="not a plain path"):
        attach(mlp(), name=f"{job.name}-other", tokenizer="any")
    with pytest.raises(paramd.Error, match="not a plain path"):
        job.export(tmp_path / "out", tokenizer="any")
    assert not contents(tmp_path)
