# A LLaMA-Factory recipe. Nothing here mentions paramd. From this folder:
#
#   paramd-run --nproc-per-node 2 --no-python llamafactory-cli train recipe.yaml
#
# With Liger itself, users report a Triton error, and then a mismatch of bfloat16 and float.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
add_special_tokens: "<answer>,</answer>"
resize_vocab: true
enable_liger_kernel: true
deepspeed: ../ds_config_offload.json

stage: sft
do_train: true
finetuning_type: lora
lora_target: all
additional_target: embed_tokens,lm_head

dataset_dir: .
dataset: capitals
template: chatml
val_size: 4

output_dir: ../../../out/llamafactory
overwrite_output_dir: true
bf16: true
gradient_checkpointing: true
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1.0e-3
lr_scheduler_type: cosine
max_steps: 12
logging_steps: 1
eval_strategy: steps
eval_steps: 4
save_steps: 4
save_total_limit: 2
load_best_model_at_end: true
report_to: none
