"""Runs the examples of the README and of docs/ as they are written, and follows their links."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers

import paramctl
import paramd
import paramd.accelerate
import paramd.lightning
from language_models import gpt2, llama, tokens, train
from monitoring import ROOT, program, unshare
from support import adamw, assert_equal

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "deploy/README.md"])
}
# test_tutorial.py runs that page, whose steps wait for one another.
WITH_EXAMPLES = [page for page in PAGES if page != "docs/tutorial.md"]
STEPS = 3
NOT_RUN = {
    r'device="cuda|--device cuda': "it needs a GPU",
    r"^(make|\.venv/|.*build/bin/|pip |cmake )": "it builds or tests the project, as CI does",
    r"^sbatch ": "test_run_hosts.py does the same with a Slurm of its own",
    r"^docker ": "it needs a container engine",
    r"^(helm|kubectl) ": "tests/cluster does the same to a control plane of its own",
    r"node0": "it needs other hosts; test_security.py and test_run_nodes.py do the same on one",
    r"s3://": "it needs a bucket; test_s3.py does the same with a server of its own",
    r"--watch": "it never ends; test_cli.py and test_metrics.py do the same",
    r"^paramctl top": "it needs a terminal; test_top.py does the same",
    r"to-plain": "it needs a checkpoint; test_stored_checkpoints.py does the same",
    r"vllm serve|paramd\.vllm": "it needs vLLM; tests/vllm does the same in its environment",
    r"llamafactory-cli": "LLaMA-Factory's own tests run this, in its environment",
}
TRAINER_SCRIPT = """
import sys, torch, transformers
parser = transformers.HfArgumentParser(transformers.TrainingArguments)
(arguments,) = parser.parse_args_into_dataclasses(
    [*sys.argv[1:], "--output_dir=out", "--max_steps=2", "--use_cpu"]
)
model = transformers.AutoModelForCausalLM.from_pretrained("Llama-3.2-1B")
rows = [{"input_ids": row, "labels": row} for row in torch.arange(64).view(16, 4)]
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""
# A script is quicker than a person, and than a daemon that it has just started.
PATIENT = """paramctl() {
  for _ in {1..60}; do command paramctl "$@" && return; sleep 0.5; done; false
}"""
ACCELERATE_CONFIG = """
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 1}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def why_not_run(code):
    reasons = (why for pattern, why in NOT_RUN.items() if re.search(pattern, code, re.MULTILINE))
    return next(reasons, None)


def cases(examples):
    """One for each different example, named after the first page that has it."""
    pages = {code: page for page, code in reversed(examples)}
    return [
        pytest.param(
            page, code, id=page, marks=[pytest.mark.skip(why)] if (why := why_not_run(code)) else []
        )
        for code, page in reversed(pages.items())
    ]


def shell_scripts():
    """A page's commands go on from one another. Those of DeepSpeed's days are left out."""
    for page in WITH_EXAMPLES:
        runnable = ""
        for code in blocks(page, "sh"):
            if why_not_run(code):
                yield page, code
            else:
                runnable += re.sub(r".*# Before\.\n| +# After\.", "", code)
        if runnable:
            yield page, runnable


@pytest.fixture
def own_cluster(tmp_path, monkeypatch):
    """The examples all call their job run1."""
    monkeypatch.chdir(tmp_path)
    with paramd.LocalCluster(1, tmp_path) as cluster:
        monkeypatch.setenv("PARAMD_ADDRESS", cluster.address)
        yield cluster


def trained_job():
    model = gpt2()
    optimizer = adamw(model)
    job = paramd.attach(model, optimizer, name="run1")
    train(model, optimizer, STEPS)
    return job


class Loader(list):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def users_names():
    """What the examples take for granted."""
    model = llama()
    optimizer = adamw(model)
    loader = Loader({"input_ids": tokens(step), "labels": tokens(step)} for step in range(STEPS))
    return {
        **{
            module.__name__: module
            for module in (accelerate, lightning, paramd, torch, transformers)
        },
        "AutoModelForSequenceClassification": transformers.AutoModelForSequenceClassification,
        "model": model,
        "config": model.config,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer),
        "loader": loader,
        "batch_for": lambda step, rank: loader[step],
        "dataset": [{"input_ids": row, "labels": row} for row in torch.randint(101, (128, 4))],
        "collate": torch.utils.data.default_collate,
        "rank": 0,
        "total_steps": STEPS,
    }


@pytest.mark.parametrize(
    ("page", "code"),
    cases([(page, code) for page in WITH_EXAMPLES for code in blocks(page, "python")]),
)
def test_python_example(page, code, own_cluster, monkeypatch, capsys):
    if page == "README.md":  # It takes nothing for granted.
        exec(compile(code, page, "exec"), {})
        assert capsys.readouterr().out == "step 100, loss 0.00\n"
        return
    names = users_names()
    Path("ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    names["model"].save_pretrained("checkpoints/base")
    names["model"].save_pretrained("out/checkpoint-500")
    if "reader" in code:
        with paramd.attach(model := llama(), optimizer := adamw(model), name="run1"):
            train(model, optimizer, STEPS)
    if "before-decay" in code:
        with trained_job() as job:
            job.snapshot("before-decay")
            weight = job.state_dict()["transformer.wte.weight"]
    if "accelerator." in code:
        monkeypatch.setenv("PARAMD_JOB_NAME", "run1")
        accelerator = names["accelerator"] = paramd.accelerate.Accelerator()
        model, names["optimizer"] = accelerator.prepare(names["model"], names["optimizer"])
        accelerator.backward(model(**names["loader"][0]).loss)
        names["job"] = accelerator.job_of(model)

    exec(compile(code, page, "exec"), names)

    if "flat" in names:
        assert_equal(names["flat"], weight.flatten())
    elif "reader" in names:
        names["reader"].close()
        assert capsys.readouterr().out.startswith(f"step {STEPS}: ")
    elif "job" in names:
        with names["job"] as job:
            assert job.step == (STEPS if ".backward()" in code else int("accelerator." in code))
    elif "trainer" in names:
        assert isinstance(names["trainer"].strategy, paramd.lightning.Strategy)
    elif "MyTrainer" in names:
        assert issubclass(names["MyTrainer"], transformers.Seq2SeqTrainer)
    else:
        assert "fused with rope" in capsys.readouterr().out


def on_a_network_of_its_own(script):
    """So that the fixed ports are free, and the daemons end with the script."""
    apart = unshare("--net", "--pid", "--kill-child")
    return [*apart, "bash", "-ec", f"{program('ip')} link set lo up\n{PATIENT}\n{script}"]


@pytest.mark.parametrize(("page", "script"), cases(list(shell_scripts())))
@pytest.mark.slow
def test_shell_examples(page, script, own_cluster):
    trained_job().close()
    llama().save_pretrained("Llama-3.2-1B")
    Path("train.py").write_text(TRAINER_SCRIPT)
    Path("zero3.yaml").write_text(ACCELERATE_CONFIG)
    config = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto"}
    Path("ds.json").write_text(json.dumps(config))
    if "jq " in script:
        program("jq")
    environment = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    command = ["bash", "-eo", "pipefail", "-c", script]
    if re.search(r"^paramd ", script, re.MULTILINE):
        command = on_a_network_of_its_own(script)
    if re.search(r"^paramd(-run)? ", script, re.MULTILINE):
        del environment["PARAMD_ADDRESS"]

    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)

    assert result.returncode == 0, result.stdout + result.stderr
    for shown in blocks(page, "text"):
        assert shown in result.stdout


def test_the_sizing_table_is_what_plan_estimates():
    rows = re.findall(r"^\| (\d+B \|.*) \|$", PAGES["docs/sizing.md"], re.MULTILINE)
    assert rows
    for row in rows:
        size, hosts, memory, relays, micro_batches, *seconds, arithmetic = row.split(" | ")
        count = 8 * int(hosts)
        for gbps, step in zip((100, 400, 1600), seconds, strict=True):
            flags = (
                f"--parameters={size} --shards={count} --trainers={count} --hosts={hosts} "
                f"--micro-batches={micro_batches} --tokens=8192 --tflops=400 --link-gbps={gbps}"
            )
            plan = paramctl.run("plan", *flags.split(), check=True).stdout
            assert f"about {step} s, and its arithmetic alone {arithmetic} s" in plan
            assert f" {memory} " in plan
            assert f"relays take {relays}." in plan


def anchors(text):
    prose = re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", PAGES[page]):
        file, _, anchor = target.partition("#")
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path.read_text()), target
    assert page == "README.md" or f"({page})" in PAGES["README.md"]


def test_troubleshooting_quotes_messages_that_exist():
    """Each stretch between two variable parts must be in one file of the product's source."""
    folders = ("cli", "client", "core", "server", "transport", "python/paramd")
    paths = [x for name in folders for x in (ROOT / name).rglob("*") if x.suffix in (".cc", ".py")]
    sources = [re.sub(r'"\s+f?"', "", path.read_text()) for path in paths]  # Joins long strings.
    messages = re.findall(r"^- \*\*`([^`]+)`", PAGES["docs/troubleshooting.md"], re.MULTILINE)
    assert messages
    for message in messages:
        parts = " ".join(message.split()).split("…")
        assert any(all(part in source for part in parts) for source in sources), message


def test_the_plot_shows_the_current_figures():
    drawn = subprocess.check_output([sys.executable, ROOT / "scripts" / "plot.py"], text=True)
    assert drawn == (ROOT / "docs" / "step.svg").read_text(), "run scripts/plot.py > docs/step.svg"
