"""Compares with real DeepSpeed, which runs this file once as a script."""

import inspect
import json
import sys
from pathlib import Path

import pytest
import torch

import paramd
import peer
from paramd.deepspeed import _keys, _optimizers
from paramd.deepspeed._config import Config
from paramd.deepspeed._settings import Given

pytestmark = pytest.mark.slow

UPDATES = 24
CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.05, "cycle_first_step_size": 5}
DECAY = {"decay_step_size": 2, "decay_lr_rate": 0.3, "decay_mom_rate": 0.005}
SCHEDULES = [
    ("WarmupLR", {}),
    ("WarmupLR", {"warmup_num_steps": 1}),
    ("WarmupLR", {"warmup_num_steps": 7, "warmup_min_lr": 0.001, "warmup_max_lr": [0.02, 0.04]}),
    ("WarmupLR", {"warmup_num_steps": 7, "warmup_type": "linear", "last_batch_iteration": -1}),
    ("WarmupDecayLR", {"total_num_steps": 20, "warmup_num_steps": 6}),
    ("WarmupDecayLR", {"total_num_steps": 4, "warmup_num_steps": 6, "warmup_min_lr": 1e-4}),
    ("WarmupDecayLR", {"total_num_steps": 9, "warmup_num_steps": 1, "warmup_type": "linear"}),
    ("WarmupCosineLR", {"total_num_steps": 18, "warmup_num_steps": 5}),
    ("WarmupCosineLR", {"total_num_steps": 5, "warmup_num_steps": 5, "warmup_type": "linear"}),
    ("WarmupCosineLR", {"total_num_steps": 2000, "warmup_min_ratio": 0.2}),
    ("WarmupCosineLR", {"total_num_steps": 12, "warmup_num_steps": 1, "cos_min_ratio": 0.1}),
    ("OneCycle", {"cycle_min_lr": [0.01, 0.02], "cycle_max_lr": 0.05}),
    ("OneCycle", CYCLE),
    ("OneCycle", CYCLE | DECAY | {"cycle_second_step_size": 8}),
    ("OneCycle", CYCLE | DECAY | {"cycle_second_step_size": 0, "cycle_momentum": False}),
    ("OneCycle", CYCLE | {"cycle_first_stair_count": 2, "cycle_min_mom": [0.5, 0.7]}),
    ("OneCycle", CYCLE | {"cycle_second_stair_count": 3, "cycle_max_mom": 0.95}),
    ("LRRangeTest", {}),
    ("LRRangeTest", {"lr_range_test_step_size": 5, "lr_range_test_staircase": True}),
]
# DeepSpeed's own Adam and Lion need compiling.
OPTIMIZERS = [
    ("Adam", {"torch_adam": True}),
    ("Adam", {"torch_adam": True, "adam_w_mode": False}),
    ("Adam", {"torch_adam": True, "adam_w_mode": False, "weight_decay": 0.3}),
    ("AdamW", {"torch_adam": True, "adam_w_mode": False, "betas": [0.5, 0.7], "eps": 0.01}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
]
RUNS = [
    *((OPTIMIZERS[0], schedule) for schedule in SCHEDULES),
    *((optimizer, ("OneCycle", CYCLE)) for optimizer in OPTIMIZERS[-2:]),
    *((optimizer, None) for optimizer in OPTIMIZERS),
]
SCALINGS = [
    {},
    {"loss_scale": 64},
    {"loss_scale_window": 3},
    {"loss_scale_window": 1, "hysteresis": 1},
    {"loss_scale_window": 4, "hysteresis": 3, "consecutive_hysteresis": True},
    {"loss_scale_window": 50, "initial_scale_power": 3, "min_loss_scale": 3},
]
OVERFLOWS = [mark == "x" for mark in ".x...xx......x.xxxx.........x..x" + "." * 1010]


def config_of(optimizer, schedule):
    config = {"train_batch_size": 1, "gradient_clipping": 0}
    config["optimizer"] = {"type": optimizer[0], "params": dict(optimizer[1])}
    if schedule:
        config["scheduler"] = {"type": schedule[0], "params": dict(schedule[1])}
    return config


def model_and_groups():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    return model, [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.03}]


def train(model, optimizer, update):
    """The rates and betas that each update applies, and the last weights."""
    applied = []
    for step in range(UPDATES):
        applied += [x for g in optimizer.param_groups for x in (g["lr"], *g.get("betas", ()))]
        update(model(torch.tensor([[1.0, -2.0, step / 10]])).square().sum())
    return applied, [x for p in model.parameters() for x in p.flatten().tolist()]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    path = tmp_path_factory.mktemp("peer") / "answers.json"
    peer.run(__file__, path, ranks=1)
    return json.loads(path.read_text())


@pytest.mark.parametrize("index", range(len(RUNS)))
def test_updates_equal_the_engines(theirs, index):
    settings = Config.read(config_of(*RUNS[index])).resolve(Given())
    model, groups = model_and_groups()
    optimizer = settings.optimizer(groups)
    scheduler = settings.scheduler(optimizer) if settings.has_scheduler else None

    def update(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()

    applied, weights = train(model, optimizer, update)
    assert applied == pytest.approx(theirs["runs"][index][0], rel=1e-12, abs=1e-18)
    assert weights == pytest.approx(theirs["runs"][index][1], abs=1e-6)


@pytest.mark.parametrize("start", [0, 3, 9])
@pytest.mark.parametrize("index", range(len(SCALINGS)))
def test_loss_scale_equals_deepspeeds_and_goes_on_from_it(theirs, index, start):
    states = theirs["scalers"][index]
    settings = Config.read({"fp16": SCALINGS[index]}).resolve(Given(micro_batch=1, fp16=True))
    scaler = settings.loss_scaler()
    if start:
        scaler.load_deepspeed_state(states[start])
    assert scaler.scale == states[start]["cur_scale"]
    for overflowed, state in zip(OVERFLOWS[start:], states[start + 1 :], strict=False):
        if state is None:
            with pytest.raises(paramd.Error, match="lowest loss scale"):
                scaler.update(overflowed)
        else:
            scaler.update(overflowed)
            assert scaler.scale == state["cur_scale"]


def test_the_scalers_both_grow_and_give_up(theirs):
    default, *_, doomed = theirs["scalers"]
    assert default[-1]["cur_scale"] == 2 * default[100]["cur_scale"]
    assert doomed[-1] is None


def test_defaults_equal_those_of_the_compiled_optimizers(theirs):
    for name, defaults in theirs["defaults"].items():
        ours = json.loads(json.dumps(_optimizers.defaults(name, {})))
        assert ours == {key: defaults[key] for key in ours}


def test_every_key_of_deepspeed_is_known(theirs):
    assert len(theirs["keys"]) > 150
    assert set(theirs["keys"]) - set(_keys.RULES) == set()


def _engine_run(deepspeed, config):
    model, groups = model_and_groups()
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, model_parameters=groups, config=config
    )

    def update(loss):
        engine.backward(loss)
        engine.step()

    return train(engine, optimizer, update)


def _scaler_states(block):
    """Before each step, ending in None if the scaler gives up."""
    from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
    from deepspeed.runtime.precision_config import DeepSpeedFP16Config

    fp16 = DeepSpeedFP16Config(enabled=True, **block)
    scaler = CreateLossScaler(
        torch.half, fp16.loss_scale, fp16.loss_scale == 0, fp16.dynamic_loss_scale_args()
    )
    states = []
    for overflowed in OVERFLOWS:
        states.append(dict(vars(scaler)))
        try:
            scaler.update_scale(overflowed)
        except Exception as error:
            assert "minimum" in str(error)
            return [*states, None]
    return states


def _all_keys():
    from deepspeed.runtime import config, lr_schedules, precision_config
    from deepspeed.runtime.zero import config as zero

    keys = set(config._REMOVED_TOP_LEVEL_CONFIG_KEYS)
    keys |= {f"zero_optimization.{name}" for name in config._REMOVED_ZERO_CONFIG_KEYS}

    class Spy(dict):
        """Notes each top-level key that DeepSpeed looks for."""

        def get(self, key, default=None):
            keys.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            keys.add(key)
            return super().__contains__(key)

        def keys(self):
            return self

        def __copy__(self):
            return self

    config.DeepSpeedConfig(Spy(train_batch_size=1))
    for block, model in {
        "fp16": precision_config.DeepSpeedFP16Config,
        "bf16": precision_config.DeepSpeedBF16Config,
        "zero_optimization": zero.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": zero.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": zero.DeepSpeedZeroOffloadOptimizerConfig,
    }.items():
        for name, field in model.model_fields.items():
            keys |= {f"{block}.{name}", f"{block}.{field.alias or name}"}
    for name in lr_schedules.VALID_LR_SCHEDULES:
        _, *parameters = inspect.signature(getattr(lr_schedules, name)).parameters
        keys |= {f"scheduler.params.{parameter}" for parameter in parameters}
    return sorted(keys)


def _answer(path):
    import deepspeed
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
    from deepspeed.ops.adam import FusedAdam
    from deepspeed.ops.lion import FusedLion

    compiled = {"AdamW": FusedAdam, "Lion": FusedLion, "Adagrad": DeepSpeedCPUAdagrad}
    answers = {
        "runs": [_engine_run(deepspeed, config_of(*run)) for run in RUNS],
        "scalers": [_scaler_states(block) for block in SCALINGS],
        "keys": _all_keys(),
        "defaults": {
            name: {key: x.default for key, x in inspect.signature(kind).parameters.items()}
            for name, kind in compiled.items()
        },
    }
    Path(path).write_text(json.dumps(answers, default=str))


if __name__ == "__main__":
    _answer(sys.argv[1])
