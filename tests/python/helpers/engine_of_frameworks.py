"""What scripts with a DeepSpeed config reach for under a Trainer or an Accelerator."""

import copy
import importlib.metadata

import accelerate
import deepspeed
import torch
import transformers
from accelerate.state import AcceleratorState
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from trl.models.utils import prepare_deepspeed, unwrap_model_for_generation

import tiny_training
from deepspeed_loop import configured
from loops import weights_of
from support import assert_equal

assert importlib.metadata.version("deepspeed") == deepspeed.__version__
transformers.utils.versions.require_version("deepspeed>=0.14")


class Older(transformers.Trainer):
    def training_step(self, model, inputs, *_):
        return self.deepspeed.backward(self.compute_loss(model, inputs)).detach()


config = {"zero_optimization": {"stage": 3}, "gradient_accumulation_steps": "auto"}
options = tiny_training.DEFAULTS | {"max_steps": 2, "gradient_accumulation_steps": 2}
args = transformers.TrainingArguments("out", deepspeed=config, **options)
assert args.hf_deepspeed_config.is_zero3()
assert args.hf_deepspeed_config.get_value("gradient_accumulation_steps") == 2
trainer = Older(tiny_training.language_model(), args, train_dataset=tiny_training.rows(8))
teacher = prepare_deepspeed(tiny_training.language_model(), trainer.accelerator)
for _ in range(2):
    trainer.train()
engine, weights = trainer.model_wrapped, weights_of(trainer.model)
assert engine is trainer.deepspeed
assert engine.module is trainer.accelerator.unwrap_model(engine) is trainer.model
assert (engine.global_steps, engine.zero_optimization_stage()) == (4, 3)
assert engine.get_global_grad_norm() == trainer.state.log_history[-2]["grad_norm"]
assert_equal(dict(engine._zero3_consolidated_16bit_state_dict()), weights)
assert_equal(dict(trainer.accelerator.get_state_dict(engine)), weights)
engine.save_checkpoint("of-trainer")
assert_equal(get_fp32_state_dict_from_zero_checkpoint("of-trainer"), weights)
assert not teacher.training
assert_equal(weights_of(teacher), weights_of(tiny_training.language_model()))

AcceleratorState._reset_state()
loop = configured(accelerate.Accelerator).train(stop=4)
engine, accelerator = loop.model, loop.accelerator
assert accelerator.deepspeed_engine_wrapped.engine is engine
assert (engine.global_steps, engine.train_batch_size()) == (2, 4)
assert engine.get_lr() == loop.scheduler.get_last_lr()
assert type(copy.deepcopy(engine)) is type(engine.module) is torch.nn.Sequential
engine.save_checkpoint("of-loop", client_state={"next": 4})
expected = loop.train(4).result()
assert_equal(loop.train(engine.load_checkpoint("of-loop")[1]["next"]).result(), expected)
teacher = prepare_deepspeed(tiny_training.language_model(), accelerator)
with unwrap_model_for_generation(teacher, accelerator) as inner:
    assert inner is teacher.module
    assert inner.generate(torch.tensor([[1]]), max_new_tokens=2).shape == (1, 3)
