"""Every causal language model in the installed transformers. `make test-architectures` runs them all."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import headrace
from support.architectures import tiny_model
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


def streamed(folder):
    """In a quarter of its size, or else in the least that its largest unfused weight allows."""
    try:
        return headrace.load(folder, budget="25%")
    except headrace.BudgetError as error:
        return headrace.load(folder, budget=str(error).rpartition("(")[2].split()[0])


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
    if isinstance(plain, str):
        assert kind not in SAMPLE, plain
        pytest.skip(f"{kind} does not run small in plain transformers ({plain})")
    model = streamed(tmp_path)
    assert type(model) is type(plain)
    with torch.no_grad():
        assert_agrees(model(ids).logits, plain(ids).logits)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    try:
        expected = plain.generate(ids, **options)
    except Exception:  # Nothing to compare with.
        expected = None
    assert expected is None or torch.equal(model.generate(ids, **options), expected)
    stats = headrace.stats(model)
    assert 0 < stats.peak_bytes <= stats.budget_bytes

    headrace.save(model, tmp_path / "again")
    with torch.no_grad():
        again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
        assert_agrees(again(ids).logits, plain(ids).logits)
