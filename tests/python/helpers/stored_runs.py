"""The runs that wrote tests/data/frameworks. Each works in the current folder, and returns weights.

Changing one makes the stored data useless.
"""

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from paramd._engine.loop import initialize

ROWS = torch.arange(48.0).view(12, 4).sin()


class Model(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.load_state_dict({"weight": ROWS[:2], "bias": ROWS[2, :2]})

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def weights_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def with_trainer(kind, checkpoint=None, callbacks=None):
    arguments = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    args = transformers.TrainingArguments("trainer", learning_rate=0.1, **arguments, **quiet)
    trainer = kind(Model(), args, train_dataset=[{"x": x} for x in ROWS], callbacks=callbacks)
    trainer.train(checkpoint)
    return weights_of(trainer.model)


def with_accelerate(kind, checkpoint=None):
    accelerator, model = kind(cpu=True), Model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
    if checkpoint is not None:
        accelerator.load_state(checkpoint)
    for step in range(0 if checkpoint is None else 2, 4):
        accelerator.backward(model(ROWS[step])["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            accelerator.save_state("accelerate")
    return weights_of(model)


def with_engine(checkpoint=None):
    """The trainers run RMSprop, so its state is stored under its own names."""
    model, config = Model(), {"train_batch_size": 1, "gradient_clipping": 0}
    engine, *_ = initialize(
        model=model,
        optimizer=torch.optim.RMSprop(model.parameters(), 0.1, momentum=0.5),
        lr_scheduler=lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.5),
        config=config,
        dist_init_required=False,
    )
    first = 0 if checkpoint is None else engine.load_checkpoint(checkpoint)[1]["next"]
    for step in range(first, 4):
        engine.backward(engine(ROWS[step])["loss"])
        engine.step()
        if step == 1:
            engine.save_checkpoint("engine", client_state={"next": 2})
    return weights_of(model)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


def with_lightning(strategy, checkpoint=None, epochs=2):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = dict.fromkeys([*off, "use_distributed_sampler"], False)
    trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, max_epochs=epochs, **options)
    trainer.fit(Module(), DataLoader(ROWS, 4), ckpt_path=checkpoint)
    trainer.save_checkpoint(f"lightning/epochs-{epochs}.ckpt")
    return weights_of(trainer.lightning_module)
