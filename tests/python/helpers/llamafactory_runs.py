"""Runs recipes in LLaMA-Factory's environment: `llamafactory_runs.py RECIPE...`, each as JSON.

They share one start of Python, which is most of their time.
"""

import json
import sys
from pathlib import Path

import torch.distributed as dist
import transformers
from llamafactory.train.tuner import run_exp


class NoteTheModel(transformers.TrainerCallback):
    def on_train_end(self, args, state, control, model, **_):
        fused = [type(each).__name__ for each in model.modules() if "forward" in vars(each)]
        kinds = [type(each).__name__ for each in model.parameters()]
        if args.should_save:
            notes = {"patched": sorted(set(fused)), "parameters": sorted(set(kinds))}
            Path(args.output_dir, "notes.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    end_the_group, dist.destroy_process_group = dist.destroy_process_group, lambda: None
    for recipe in map(json.loads, sys.argv[1:]):
        try:
            run_exp(recipe, [NoteTheModel()])
        except RuntimeError as error:
            if "does not support" not in str(error):
                raise
            Path(f"{recipe['output_dir']}.refusal").write_text(str(error))
    if dist.is_initialized():
        end_the_group()
