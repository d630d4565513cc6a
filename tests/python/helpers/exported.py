"""A tiny tokenizer, and checks of exported folders."""

import tokenizers
import torch
import transformers as hf

from language_models import llama

PROMPT = "w5 w6 w7"


def word_tokenizer(size=101):
    vocabulary = {f"w{index}": index for index in range(size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="w0", pad_token="w1")


def pretrained(folder, model=None):
    """Returns a model that was loaded from a folder with a tokenizer."""
    (model or llama()).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_pipeline_is(folder, model):
    """Returns the pipeline's tokenizer."""
    pipeline = hf.pipeline("text-generation", str(folder), device="cpu")
    ids = pipeline.tokenizer(PROMPT, return_tensors="pt").input_ids
    assert ids.tolist() == [[5, 6, 7]]
    with torch.no_grad():
        expected = model.eval()(input_ids=ids).logits
        torch.testing.assert_close(pipeline.model(ids).logits, expected)
    (result,) = pipeline(PROMPT, max_new_tokens=1, do_sample=False, return_tensors=True)
    assert result["generated_token_ids"] == [5, 6, 7, expected[0, -1].argmax()]
    return pipeline.tokenizer
