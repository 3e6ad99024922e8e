"""Every causal language model in the installed transformers. `make test-architectures` runs them all."""

import copy
import warnings

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import headrace
from headrace.generating.abilities import abilities_of
from support.architectures import UNTESTED, tiny_model
from support.generating import assert_generates_as, clocks, plain_decoding, prompt_rows, random_prompts
from support.models import assert_agrees, tokens

SAMPLE = {
    "deepseek_v3",
    "exaone",
    "falcon",
    "gemma3_text",
    "gpt_neox",
    "gpt_oss",
    "mamba",
    "opt",
    "qwen3_moe",
    "qwen3_next",
}


def dictating(draft, text):
    """Makes a draft model guess this text."""

    def dictate(_, __, keywords, output):
        positions = keywords["position_ids"][0, keywords["input_ids"].shape[1] - output.logits.shape[1] :]
        output.logits[0, torch.arange(len(positions)), torch.tensor(text)[positions + 1]] += 100

    draft.register_forward_hook(dictate, with_kwargs=True)
    return draft


def check_generate(plain, model):
    """A batch, a prompt in pieces with a draft that is always right, and a follow-up with one that is wrong."""
    prompts = random_prompts(11, 4, 11)
    assert_generates_as(plain, model, prompts, 3)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    vocabulary = plain.get_input_embeddings().weight.shape[0]
    wrong = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))
    right, (prompt,) = plain, random_prompts(10)
    if abilities_of(plain).is_recurrent:  # It cannot be a draft itself.
        right = dictating(copy.deepcopy(wrong), prompt + plain_decoding(plain, prompt, 7)[0] + [0] * 7)
    with clocks(), prompt_rows(4), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The draft model is ignored")
        (first,) = assert_generates_as(plain, model, [prompt], 7, draft=right)
        assert_generates_as(plain, model, [prompt + first.token_ids + [5, 6]], 5, draft=wrong)


def greedy(model, ids):
    return model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[] if kind in SAMPLE else [pytest.mark.exhaustive])
        for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ],
)
def test_it_streams_as_it_runs_plainly(kind, tmp_path):
    ids = tokens()
    plain = tiny_model(kind, tmp_path, ids)
    assert isinstance(plain, str) == (kind in UNTESTED), plain
    if kind in UNTESTED:
        pytest.skip(f"{kind} does not run small in plain transformers ({plain})")
    model = headrace.load(tmp_path, budget="25%")
    assert type(model) is type(plain)
    with torch.no_grad():
        assert_agrees(model(ids).logits, plain(ids).logits)
    assert torch.equal(greedy(model, ids), greedy(plain, ids))
    check_generate(plain, model)

    headrace.save(model, tmp_path / "again")
    with torch.no_grad():
        again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
        assert_agrees(again(ids).logits, plain(ids).logits)
