"""Tiny Transformers models, and training them beside a plain reference."""

import peft
import safetensors.torch
import torch
import transformers as hf

from support import in_threads, sgd

SIZES = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LFS_POINTER = (
    f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * 'a'}\nsize 9942981696\n"
)


def llama(tied=True, **options):
    config = hf.LlamaConfig(**SIZES, intermediate_size=64, tie_word_embeddings=tied, **options)
    return hf.LlamaForCausalLM(config)


def gpt2():
    config = hf.GPT2Config(
        **SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=1, eos_token_id=2
    )
    return hf.GPT2LMHeadModel(config)


def bert():
    config = hf.BertConfig(
        **SIZES, intermediate_size=64, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    return hf.BertForMaskedLM(config)


def t5():
    config = hf.T5Config(
        vocab_size=101,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        dropout_rate=0,
        decoder_start_token_id=0,
    )
    return hf.T5ForConditionalGeneration(config)


def mixtral():
    config = hf.MixtralConfig(
        **SIZES, intermediate_size=48, num_key_value_heads=2, num_local_experts=4
    )
    return hf.MixtralForCausalLM(config)


def with_lora(model, **options):
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def tokens(step, rank=0, world_size=1, vocabulary=101):
    ids = torch.randint(3, vocabulary, (4, 7), generator=torch.Generator().manual_seed(step))
    return ids.chunk(world_size)[rank]


def lm_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def train(model, optimizer, steps, rank=0, world_size=1, loss=lm_loss, vocabulary=101):
    for step in range(steps):
        for ids in tokens(step, rank, world_size, vocabulary).chunk(2):
            (loss(model, ids) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_all(team, reference, steps=2, **options):
    in_threads(lambda each: train(*each[:2], steps, each.rank, len(team), **options), team)
    train(reference, sgd(reference), steps, **options)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=tokens(9), labels=tokens(9)).logits


def generate(model, count):
    return model.generate(
        tokens(5)[:1], min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0
    )


def saved_tensors(folder, file="model.safetensors"):
    return safetensors.torch.load_file(folder / file)
