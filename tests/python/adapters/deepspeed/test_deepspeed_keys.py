"""Each key's verdict, and the page that lists them."""

import re
from pathlib import Path

import pytest

import paramd
from paramd.deepspeed import _keys
from paramd.deepspeed._config import Config


def nested(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


def optimizer(name="AdamW", **params):
    return {"optimizer": {"type": name, "params": params}}


def scheduler(name="WarmupLR", **params):
    return {"scheduler": {"type": name, "params": params}}


@pytest.mark.parametrize(
    ("path", "on", "off"),
    [
        ("zero_optimization.zero_quantized_weights", True, False),
        ("zero_optimization.zero_quantized_gradients", "true", "false"),
        ("zero_optimization.zenflow", {}, None),
        ("fp16.fp16_master_weights_and_grads", True, "auto"),
        ("bf16.bf16_optimizer_states", 1, 0),
        ("data_types.buffer_dtype", "bf16", "fp32"),
        ("data_types.keep_in_fp32_modules", ["router"], []),
        ("gradient_allreduce_op", "sum", "Mean"),
        ("sequence_parallel_size", 2, 1),
        ("tensor_parallel.autotp_size", 4, 0),
        ("pipeline.stages", 2, "auto"),
        ("amp.enabled", True, "auto"),
        ("amp", True, False),
        ("curriculum_learning.enabled", "maybe", False),
        ("sparse_attention", {"mode": "fixed"}, {}),
        ("weight_quantization", {"post_init_quant": {"a": 4}}, {"enabled": False}),
        ("quantization", nested("subchannel.enabled", True), nested("subchannel.enabled", False)),
        ("hifloat8.enabled", True, False),
        ("low_precision", {"enabled": True}, {"enabled": False}),
        ("compression_training", nested("a.b.enabled", True), nested("a.b.enabled", False)),
    ],
)
def test_missing_feature_is_refused_only_when_on(path, on, off):
    with pytest.raises(paramd.Error, match=f"\n  {path}: "):
        Config.read(nested(path, on))
    assert [finding[:2] for finding in Config.read(nested(path, off)).findings] == [
        (path, "no effect")
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"gradient_cliping": 1}, "did you mean gradient_clipping"),
        ({"Gradient-Clipping": 1}, "did you mean gradient_clipping"),
        ({"max_grad_norm": 1}, "did you mean gradient_clipping"),
        ({"gradient_accumulation": 4}, "did you mean gradient_accumulation_steps"),
        ({"bf61": {"enabled": True}}, "did you mean bf16"),
        ({"float16": {"enabled": True}}, "did you mean fp16"),
        ({"fp16": {"enable": True}}, "did you mean fp16.enabled"),
        ({"fp16.enabled": True}, "write it as blocks"),
        ({"lr_scheduler": {"type": "WarmupLR"}}, "did you mean scheduler"),
        ({"optimiser": {"type": "Adam"}}, "did you mean optimizer"),
        ({"optimizer": {"type": "Adam", "parms": {"lr": 1}}}, "did you mean optimizer.params"),
        ({"optimizer": {"type": "Adam", "args": {"lr": 1}}}, "optimizer.args: "),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "did you mean optimizer.params.lr"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type: is missing"),
        ({"optimizer": "AdamW"}, "must be a block"),
        ({"elasticity": {"enabeld": True}}, "did you mean elasticity.enabled"),
        (nested("zero_optimization.zero_quantised_weights", True), "did you mean zero_opt"),
        (nested("zero_optimization.gradient_clipping", 1), "did you mean gradient_clipping"),
        (nested("tensorboard.gradient_clipping", 1), "belongs at the top level"),
        (nested("ds_config.fp16.enabled", True), "ds_config.fp16: belongs at the top level"),
        (optimizer(weight_deacy=0.1), "did you mean optimizer.params.weight_decay"),
        (optimizer(rho=0.1), "optimizer.params.rho: "),
        (optimizer("Lion", eps=1e-8), "eps: this type of optimizer does not take it"),
        (optimizer("OneBitAdam"), "paramd has no 'OneBitAdam'"),
        (optimizer(amsgrad=True), "amsgrad: "),
        (optimizer(bias_correction=False), "bias_correction: "),
        (optimizer(max_grad_norm=1), "set by gradient_clipping"),
        (optimizer(betas=[0.9, 1]), "betas: must be two numbers"),
        (optimizer("SGD", nesterov=True), "needs a momentum"),
        (scheduler("WarmupCosine"), "did you mean WarmupCosineLR"),
        (scheduler("WarmupDecayLR"), "total_num_steps: is missing"),
        (scheduler("WarmupDecayLR", total_num_steps=None), "total_num_steps: is missing"),
        (scheduler(warmup_type="cosine"), 'must be "log" or "linear"'),
        (scheduler(warmup_num_steps=0.1), "must be a whole number"),
        (scheduler(last_batch_iteration=5), "last_batch_iteration: "),
        (scheduler("OneCycle", cycle_min_lr=0, cycle_max_lr="auto"), "cycle_max_lr: must be"),
        (nested("zero_optimization.stage", 4), "from 0 to 3"),
        (nested("zero_optimization.offload_param.device", "disk"), '"cpu" or "nvme"'),
        ({"fp16": {"enabled": True}, "bfloat16": {"enabled": True}}, "bfloat16.enabled: fp16 is"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "contradicts bf16.enabled"),
        ({"torch_autocast": {"enabled": True}}, "needs torch_autocast.dtype"),
        ({"train_batch_size": 10, "gradient_accumulation_steps": 4}, "10 is no multiple"),
    ],
)
def test_refused(source, message):
    with pytest.raises(paramd.Error, match=message):
        Config.read(source)


def test_all_refusals_come_at_once():
    with pytest.raises(paramd.Error) as error:
        Config.read({"amp": {"enabled": True}, "gradient_clipping": "x", **optimizer("Lamb")})
    keys = [line.split(":")[0].strip() for line in str(error.value).splitlines()[1:]]
    assert keys == ["amp.enabled", "gradient_clipping", "optimizer.type"]


@pytest.mark.parametrize(
    ("source", "suggestion"),
    [
        ({"remarks": "x"}, None),
        ({"eval_batch_size": 4}, None),
        ({"optimizer": {"type": "Adam", "remarks": "x"}}, None),
        (nested("fp16.opt_level", "O2"), None),
        ({"steps_per_prnit": 1}, "steps_per_print"),
        ({"gradient_checkpointing": True}, "activation_checkpointing"),
        (nested("zero_optimisation.stage", 3), "zero_optimization"),
        (nested("zero_optimization.overlap_com", True), "zero_optimization.overlap_comm"),
        ({"deterministic_mod": False}, "deterministic_mode"),
    ],
)
def test_harmless_unknown_key_is_only_reported(source, suggestion):
    (note,) = [note for _, verdict, note in Config.read(source).findings if verdict == "unknown"]
    assert note.partition("did you mean ")[2].rstrip("?") == (suggestion or "")


@pytest.mark.parametrize(
    "source",
    [
        *(
            nested("zero_optimization.stage3_prefetch_bucket_size", size)
            for size in ("auto", 921.6, 1e9)
        ),
        nested("zero_optimization.sub_group_size", 1e14),
        nested("autotuning.arg_mappings.gradient_accumulation_steps", "--steps"),
        {"fp16": {"loss_scale": -1, "fp16_master_weights_and_grads": True, "enabled": False}},
        {"_optimizer": {"type": "Lamb"}},
        {"optimizer": {}},
    ],
)
def test_without_effect(source):
    assert Config.read(source).findings[0].verdict == "no effect"


@pytest.mark.parametrize(
    ("block", "stage"),
    [(None, 0), (False, 0), (True, 1), ({"stage": "3"}, 3), ({"stage": "auto"}, 0)],
)
def test_stage(block, stage):
    assert Config.read({"zero_optimization": block}).stage == stage


def test_log_is_brief(caplog):
    zero = {"offload_param": {"device": "nvme", "nvme_path": "/x"}, "overlap_comm": True}
    Config.read({"zero_optimization": zero, "dump_stat": 1, "steps_per_print": 1}).log()
    nvme, unknown, idle = caplog.messages
    assert "NVMe" in nvme and "offload_param" in nvme
    assert "dump_stat" in unknown and "dump_state?" in unknown
    assert idle.endswith(
        "zero_optimization.{offload_param.nvme_path, overlap_comm}, steps_per_print"
    )
    caplog.clear()
    Config.read({"gradient_clipping": 1}).log()
    assert not caplog.messages


def columns(keys):
    """The names that are honoured, refused when on, and without effect."""
    result = set(), set(), set()
    for name, rule in keys.items():
        if isinstance(rule, _keys.Honoured):
            result[0].add(name)
        elif isinstance(rule, _keys.Unsupported) or getattr(rule, "others", None):
            result[1].add(name)
        elif isinstance(rule, _keys.NoEffect):
            result[2].add(name.removeprefix("stage3_"))
    return result


def test_the_page_lists_the_table():
    expected = {"Top level": columns(_keys.ROOT.keys)}
    for path, rule in _keys.walk():
        if isinstance(rule, _keys.Choice):
            expected[path] = ({"type", "params"}, *columns(rule.keys)[1:])
            by_type = {name: columns(keys) for name, keys in rule.types.items()}
            common = tuple(set.intersection(*x) for x in zip(*by_type.values(), strict=True))
            expected[f"Every {path}"] = common
            for name, own in by_type.items():
                expected[name] = tuple(a - b for a, b in zip(own, common, strict=True))
        elif isinstance(rule, _keys.Block) and not (rule.others or rule.same_as):
            expected[path.rpartition(".")[2]] = columns(rule.keys)

    page = (Path(__file__).parents[4] / "docs" / "deepspeed-keys.md").read_text()
    listed = {}
    for line in page.splitlines():
        cells = line.split("|")[1:-1]
        if len(cells) == 4 and "`" in line:
            names = tuple(set(re.findall("`(.*?)`", cell)) for cell in cells[1:])
            listed[cells[0].strip(" `")] = names
    assert listed == expected
