"""The run in the picture of `paramctl top`: a small Llama learns Python's help, byte by byte."""

from pydoc_data.topics import topics

import torch
import transformers

ROW_BYTES = 128

transformers.set_seed(0)
text = torch.tensor(list("".join(topics.values()).encode()))
rows = text[: len(text) // ROW_BYTES * ROW_BYTES].view(-1, ROW_BYTES)
shape = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
config = transformers.LlamaConfig.from_dict({"vocab_size": 256, "num_attention_heads": 4, **shape})
arguments = transformers.TrainingArguments(
    output_dir="out",
    max_steps=400,
    per_device_train_batch_size=4,
    learning_rate=2e-3,
    warmup_steps=20,
    lr_scheduler_type="cosine",
    save_strategy="no",
    use_cpu=True,
    deepspeed={"zero_optimization": {"stage": 3}, "train_batch_size": "auto"},
)
dataset = [{"input_ids": row, "labels": row} for row in rows]
model = transformers.LlamaForCausalLM(config)
transformers.Trainer(model, arguments, train_dataset=dataset).train()
