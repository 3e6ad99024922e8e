"""The KV cache: inside the budget, on the disk, and used again."""

import re
import resource

import peft
import pytest
import torch
import transformers

import headrace
from support.generating import (
    assert_generates_as,
    plain_decoding,
    prompt_rows,
    random_prompts,
    rows_of_passes,
    saved_pair,
)

# Of the small Llama: keys and values of 2 heads of 16 floats, in 2 layers.
TOKEN_BYTES = 2 * 2 * 16 * 4 * 2


@pytest.mark.parametrize(("budget", "spills"), [("150KB", True), ("4MB", False)])
def test_a_long_prompt_goes_through_in_pieces_and_its_cache_spills_only_if_it_must(budget, spills, tmp_path):
    plain, model = saved_pair(tmp_path, budget=budget, offload_dir=tmp_path / "offload")
    logit_rows = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: logit_rows.append(inputs[0].shape[1]))
    with prompt_rows(400), rows_of_passes(model) as rows:
        assert_generates_as(plain, model, random_prompts(1000), 3, draft=None)
    assert (rows, logit_rows) == ([400, 400, 200, 1, 1], [0, 0, 1, 1, 1])
    assert (headrace.stats(model).bytes_written > 900 * TOKEN_BYTES) == (tmp_path / "offload").exists() == spills
    assert spills or headrace.stats(model).peak_bytes > 1000 * TOKEN_BYTES + 400_000


@pytest.mark.parametrize(("budget", "dtype"), [("150KB", None), ("8MB", None), ("64MB", "float64")])
def test_a_conversation_is_not_read_again(budget, dtype, tmp_path):
    """In float64 the model runs on transformers' own cache."""
    plain, model = saved_pair(tmp_path, budget=budget, dtype=dtype)
    text = random_prompts(300)[0]
    with rows_of_passes(model) as rows:
        for _ in range(3):
            (result,) = assert_generates_as(plain, model, [text], 2, draft=None)
            text = [*text, *result.token_ids, 7, 8, 9]
        assert_generates_as(plain, model, [[*text[:100], 5]], 1)
    assert rows == [300, 1, 4, 1, 4, 1, 1]


def test_a_beginning_that_prompts_share_is_computed_once(tmp_path):
    plain, model = saved_pair(tmp_path, budget="8MB")
    (shared,) = random_prompts(200)
    with rows_of_passes(model) as rows:
        assert_generates_as(plain, model, [[*shared, token, 9] for token in range(10)], 3, draft=None)
    assert sum(rows) == 200 + 10 * (2 + 2)


def test_no_cache_outlasts_a_change_to_the_model(tmp_path):
    plain, model = saved_pair(tmp_path)
    prompts = random_prompts(20)
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    for change in (
        lambda each: each.model.layers[0].self_attn.k_proj.weight.data.mul_(3),
        lambda each: each.add_adapter(config),
        lambda each: each.model.layers[0].self_attn.k_proj.lora_A.default.weight.data.mul_(3),
        lambda each: each.model.layers[0].self_attn.k_proj.set_scale("default", 4),
        lambda each: each.disable_adapters(),
        lambda each: each.model.rotary_emb.inv_freq.mul_(2),
    ):
        headrace.generate(model, prompts, max_new_tokens=2)
        for each in (plain, model):
            torch.manual_seed(0)
            change(each)
        assert_generates_as(plain, model, prompts, 2)


@pytest.mark.filterwarnings("ignore:.*keeps a cache of its own")
def test_a_wave_is_no_larger_than_a_cache_that_cannot_spill_has_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.generating.own_cache.FREE_ACTIVATION_BYTES", 0)
    plain, model = saved_pair(tmp_path, budget="1MB", dtype="float64")
    waves = []
    model.register_forward_hook(lambda _, __, output: waves.append(len(output.logits)))
    assert_generates_as(plain.double(), model, random_prompts(*[60] * 24), 4, draft=None)
    assert 1 < max(waves) < 24


def test_a_budget_with_no_room_for_one_token_names_one_that_has(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 8, "head_dim": 128, "vocab_size": 300}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=8, **sizes)).eval()
    plain.save_pretrained(tmp_path)
    with pytest.raises(headrace.BudgetError, match=r"one token's KV cache, which takes 65\.5 KB") as raised:
        headrace.generate(headrace.load(tmp_path, budget="100KB"), [[4, 5]])
    model = headrace.load(tmp_path, budget=re.search("Use a budget of (.*) or more", str(raised.value))[1])
    assert_generates_as(plain, model, random_prompts(9, 3), 3)


def test_a_full_disk_ends_the_longest_text_and_no_other(tmp_path):
    plain, model = saved_pair(tmp_path, budget="150KB")
    long, short = random_prompts(1000, 9)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(headrace.CheckpointError, match=r"KV cache .* Free some disk space"):
            headrace.generate(model, [long])
        with pytest.warns(UserWarning, match="index 1 .*KV cache"):
            results = headrace.generate(model, [short, long, short[1:]], max_new_tokens=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [result.finish_reason for result in results] == ["length", "error", "length"]
    assert results[0].token_ids == plain_decoding(plain, short, 4)[0]
    assert_generates_as(plain, model, [long], 2)
