"""Fine-tunes Qwen2 under Lightning, loaded in `configure_model` and with fused kernels.

    paramd-run --nproc-per-node 2 lightning_qwen2.py --devices 2

Only `paramd.fuse`, in the place of Liger's patch, mentions paramd. Users report that under ZeRO-3
`from_pretrained` fails here with a size mismatch against [0], and, once that is worked around, that
the fused run is slower than the plain one. This prints a step's time; compare with --no-fuse.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import lightning
import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader

import paramd


class LanguageModel(lightning.LightningModule):
    def __init__(self, pretrained: str, fuse: bool, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model: Any = None

    def configure_model(self) -> None:
        if self.model is None:  # Lightning calls this for each of fit, validate and test.
            self.model = transformers.AutoModelForCausalLM.from_pretrained(
                self.hparams["pretrained"], dtype=torch.float32
            ).train()
            if self.hparams["fuse"]:
                paramd.fuse(self.model)

    def training_step(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(tokens, labels=tokens, use_cache=False).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"])


class TimeSteps(lightning.Callback):
    def on_train_start(self, *_: Any) -> None:
        self._seconds: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self._seconds.append(time.perf_counter() - self._began)

    def on_train_end(self, _: Any, module: lightning.LightningModule) -> None:
        module.print(f"The median step took {statistics.median(self._seconds):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen2-0.5B")
    parser.add_argument("--fuse", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--strategy", default="deepspeed_stage_3")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--batch_size", type=int, default=1, help="rows on each device")
    parser.add_argument("--tokens_per_row", type=int, default=256)
    parser.add_argument("--max_steps", type=int, default=20)
    parser.add_argument("--learning_rate", type=float, default=2e-5)
    parser.add_argument("--output_dir", default="out/lightning-qwen2")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(topics["specialnames"], return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.split(options.tokens_per_row)[:-1]  # The last is short.
    trainer = lightning.Trainer(
        strategy=options.strategy,
        devices=options.devices,
        precision=options.precision,
        max_steps=options.max_steps,
        gradient_clip_val=1.0,
        callbacks=[TimeSteps()],
        logger=lightning.pytorch.loggers.CSVLogger(options.output_dir, name="", version=""),
        log_every_n_steps=1,
        enable_checkpointing=False,
        use_distributed_sampler=False,
    )
    # In order, so that any number of devices sees the same global batches.
    own_rows = rows[: len(rows) - len(rows) % trainer.world_size]
    own_rows = own_rows[trainer.global_rank :: trainer.world_size]
    module = LanguageModel(options.model, options.fuse, options.learning_rate)
    trainer.fit(module, DataLoader(own_rows, options.batch_size))
    trainer.save_checkpoint(f"{options.output_dir}/final.ckpt")


if __name__ == "__main__":
    main()
