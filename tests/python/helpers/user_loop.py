"""A user's loop, which knows nothing of paramd: `user_loop.py FOLDER [KILL_AT [shard]]`.

It saves its state after every third update, and goes on from that if it is there. After update
KILL_AT, rank 1 is killed, or with `shard` it kills a daemon in the middle of the next update.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from outages import kill_launchers_shard

ACCUMULATION, SAVE_EVERY = 2, 3


class Updates:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def main(folder, kill_at=None, victim="rank"):
    accelerator = Accelerator(
        gradient_accumulation_steps=ACCUMULATION,
        dataloader_config=DataLoaderConfiguration(split_batches=True),
    )
    torch.manual_seed(accelerator.process_index)  # Rank 0's weights count.
    model, updates = language_model(), Updates()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 8)
    rows = torch.randint(101, (52, 9), generator=torch.Generator().manual_seed(1))
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(rows, 4), scheduler
    )
    accelerator.register_for_checkpointing(updates)
    if (folder / "state").is_dir():
        accelerator.load_state(folder / "state")
        accelerator.print(f"resumed after update {updates.count}")

    log = []
    for ids in accelerator.skip_first_batches(loader, updates.count * ACCUMULATION):
        with accelerator.accumulate(model):
            loss = model(ids, labels=ids).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                if (victim, kill_at, accelerator.process_index) == ("shard", str(updates.count), 1):
                    kill_launchers_shard(0)
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                # One rank needs the norm before the step, while the other waits in a collective.
                norm = norm.item() if accelerator.is_main_process else norm
                log.append((accelerator.reduce(loss.detach(), "mean").item(), norm))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if not accelerator.sync_gradients:
            continue
        updates.count += 1
        if updates.count % SAVE_EVERY == 0:
            accelerator.save_state(folder / "state")
        is_due = str(updates.count) == kill_at and not (folder / "killed").exists()
        if is_due and victim == "rank" and accelerator.process_index == 1:
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    accelerator.wait_for_everyone()
    accelerator.unwrap_model(model).save_pretrained(
        folder,
        is_main_process=accelerator.is_main_process,
        save_function=accelerator.save,
        state_dict=accelerator.get_state_dict(model),
    )
    if accelerator.is_main_process:
        torch.save({"log": log, "kind": type(model.lm_head.weight).__name__}, folder / "log.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
