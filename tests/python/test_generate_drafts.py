"""Drafts change the number of passes, and never the tokens."""

import collections

import pytest
import torch
import transformers

import headrace
from support import gguf_families
from support.generating import (
    assert_generates_as,
    byte_tokenizer,
    clocks,
    count_passes,
    prompt_rows,
    random_prompts,
    rows_of_passes,
    saved_pair,
)
from support.models import transformers_model


def similar_to(plain, spread=0.01):
    twin = type(plain)(plain.config).eval()
    twin.load_state_dict({name: each + spread * torch.randn_like(each) for name, each in plain.state_dict().items()})
    return twin


@pytest.mark.parametrize("source", ["lookup", "self", "folder", "loaded"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_each_source_saves_passes_and_keeps_the_logits(kind, source, tmp_path):
    plain, model = saved_pair(tmp_path / "model", kind, budget="1MB")
    similar_to(plain, 0.001).save_pretrained(tmp_path / "draft")
    draft = {"folder": tmp_path / "draft", "loaded": similar_to(plain, 0.001)}.get(source, source)
    if source == "lookup":  # With few tokens to choose from, the text soon repeats.
        plain.generation_config.suppress_tokens = model.generation_config.suppress_tokens = list(range(4, 300))
    passes = count_passes(model)
    with clocks():
        assert_generates_as(plain, model, random_prompts(12), 60, draft=draft)
    assert len(passes) < 40


def test_a_batch_with_drafts_of_different_lengths(tmp_path):
    plain, model = saved_pair(tmp_path, budget="100KB")
    passes = count_passes(model)
    with clocks():
        assert_generates_as(plain, model, random_prompts(12, 3, 30), 40, draft=similar_to(plain, 0.003))
    assert len(passes) < 30
    assert headrace.stats(model).bytes_written > 0


def test_a_draft_whose_second_guess_is_right_still_gives_two_tokens_a_pass(tmp_path):
    plain, model = saved_pair(tmp_path, budget="100KB")
    draft = similar_to(plain, 0)
    draft.lm_head.register_forward_hook(lambda _, __, x: x.scatter(2, x.argmin(2, True), x.amax(2, True) + 0.1))
    passes = count_passes(model)
    with clocks():
        assert_generates_as(plain, model, random_prompts(12, 40), 40, draft=draft)
    assert len(passes) < 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # The second runs on transformers' cache.
def test_a_draft_model_checks_what_look_up_expects_in_one_step(dtype, tmp_path):
    plain, model = saved_pair(tmp_path, budget="1MB")
    plain.generation_config.suppress_tokens = model.generation_config.suppress_tokens = list(range(4, 300))
    draft = similar_to(plain, 0).to(dtype)
    passes, steps = count_passes(model), count_passes(draft)
    with clocks():
        assert_generates_as(plain, model, random_prompts(12), 120, draft=draft)
    assert len(passes) < 16
    assert 0 < len(steps) < 80


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [3, 40])
def test_a_sliding_window_and_its_draft_serve_several_calls(dtype, count):
    sizes = transformers_model("llama")[0].config.to_diff_dict() | {"sliding_window": 16, "model_type": "mistral"}
    plain = transformers.MistralForCausalLM(transformers.MistralConfig(**sizes)).eval().to(dtype)
    model, draft = similar_to(plain, 0).to(dtype), similar_to(plain, 0.0005).to(dtype)
    with clocks():
        for prompt in random_prompts(20, 21, 5, 9):
            assert_generates_as(plain, model, [[1, *prompt]], count, draft=draft)


def test_a_source_beyond_the_drafts_context_gets_look_up_alone():
    def bart(positions):
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": positions}
        config = transformers.BartConfig(vocab_size=300, eos_token_id=None, forced_eos_token_id=None, **sizes)
        return transformers.BartForConditionalGeneration(config).eval()

    plain, draft = bart(128), bart(40)
    model = similar_to(plain, 0)
    steps = count_passes(draft)
    with clocks():
        assert_generates_as(plain, model, random_prompts(60), 10, draft=draft)
        assert not steps
        assert_generates_as(plain, model, random_prompts(30), 10, draft=draft)
        assert steps


def test_a_recurrent_draft_is_ignored_with_a_warning(tmp_path):
    plain, model = saved_pair(tmp_path)
    config = transformers.MambaConfig(vocab_size=300, hidden_size=16, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="MambaForCausalLM cannot take back"):
        assert_generates_as(plain, model, random_prompts(9), 5, draft=transformers.MambaForCausalLM(config))


def test_a_draft_that_is_larger_than_the_budget_leaves_room_for_the_cache(tmp_path):
    plain, model = saved_pair(tmp_path, budget="100KB")
    with clocks():
        for draft in (tmp_path, None, tmp_path):
            assert_generates_as(plain, model, random_prompts(30, 2), 8, draft=draft)


def test_a_draft_that_costs_more_than_it_saves_is_given_up(tmp_path):
    plain, model = saved_pair(tmp_path)
    draft = similar_to(plain, 1)
    steps = count_passes(draft)
    with clocks(pass_seconds=1, draft_seconds=0.5):
        assert_generates_as(plain, model, random_prompts(12), 60, draft=draft)
    assert 0 < len(steps) <= 10


def test_a_draft_is_loaded_once_into_the_models_budget_and_auto_then_uses_it(tmp_path):
    budget = headrace.Budget("2MB")
    plain, model = saved_pair(tmp_path / "model", budget=budget)
    plain.save_pretrained(tmp_path / "draft")
    alone = headrace.stats(budget).held_bytes
    headrace.generate(model, ["a"], max_new_tokens=1, draft=tmp_path / "draft")
    assert headrace.stats(budget).held_bytes > 1.2 * alone
    (tmp_path / "draft").rename(tmp_path / "gone")
    with pytest.raises(headrace.CheckpointError, match="The draft"):
        headrace.generate(model, ["a"], draft=tmp_path / "typo")
    for draft in (tmp_path / "draft", "auto"):
        with clocks(), rows_of_passes(model) as rows:
            assert_generates_as(plain, model, random_prompts(5), 30, draft=draft)
        assert len(rows) < 15


@pytest.mark.parametrize(
    ("options", "cause"), [({"budget": "100KB"}, "has room for"), ({"storage_dtype": "int4"}, "already")]
)
def test_self_is_ignored_where_it_cannot_help(options, cause, tmp_path):
    model = saved_pair(tmp_path, **options)[1]
    with pytest.warns(UserWarning, match=cause):
        ours = headrace.generate(model, ["a"], max_new_tokens=5, draft="self")
    assert ours == headrace.generate(model, ["a"], max_new_tokens=5, draft=None)


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    plain, model = saved_pair(tmp_path / "model")
    smaller = transformers.LlamaForCausalLM(type(plain.config).from_dict(plain.config.to_dict() | {"vocab_size": 200}))
    plain.save_pretrained(tmp_path / "draft")
    other = byte_tokenizer(extra_words=0)
    other.add_tokens([f"other{n}" for n in range(44)])
    other.save_pretrained(tmp_path / "draft")
    for draft, cause in (
        (smaller, "200 tokens"),
        (tmp_path / "draft", "44 of"),
        (transformers_model("t5")[0], "encoder"),
    ):
        for _ in range(2):
            with pytest.raises(ValueError, match=cause):
                headrace.generate(model, ["a"], draft=draft)
    assert_generates_as(plain, model, random_prompts(5), 3)


@pytest.mark.parametrize("kind", ["llama", "t5", "quantized"])
def test_a_seed_gives_the_same_tokens_whatever_the_draft_or_the_batch(kind, tmp_path):
    if kind == "quantized":
        path, plain = gguf_families.make("llama", tmp_path)
        model = headrace.load(path)
    else:
        plain, model = saved_pair(tmp_path, kind)
    prompts = random_prompts(6, 9, 6, vocabulary=100)

    def sample(prompts, **options):
        results = headrace.generate(model, prompts, max_new_tokens=30, temperature=0.8, top_p=0.9, **options)
        return [result.token_ids for result in results]

    wanted = sample(prompts, seed=5, draft=None)
    assert sample(prompts[::-1], seed=5) == wanted[::-1] != sample(prompts[::-1], seed=6)
    passes = count_passes(model)
    with clocks():
        assert [sample([each], seed=5, draft=similar_to(plain, 0.001))[0] for each in prompts] == wanted
    assert len(passes) < 0.7 * sum(map(len, wanted))
    unseeded = [torch.manual_seed(seed) and sample(prompts[:1] * 2) for seed in (1, 1, 2)]
    assert unseeded[0] == unseeded[1] != unseeded[2]
    assert unseeded[0][0] != unseeded[0][1]


def test_sampling_with_a_biased_draft_keeps_the_models_distribution(tmp_path):
    plain, model = saved_pair(tmp_path)
    prompt, draws, length, options = random_prompts(4)[0], 3000, 4, {"temperature": 0.15, "top_k": 2}
    chances = {(): 1.0}
    for _ in range(length):
        with torch.no_grad():
            best = plain(torch.tensor([[*prompt, *text] for text in chances])).logits[:, -1].topk(2)
        nexts = zip(chances.items(), best.indices.tolist(), (best.values / 0.15).softmax(1).tolist(), strict=True)
        chances = {(*text, t): p * q for (text, p), tokens, qs in nexts for t, q in zip(tokens, qs, strict=True)}
    torch.manual_seed(0)
    # Small batches leave room for drafts.
    with clocks(), rows_of_passes(model) as rows, prompt_rows(40):
        draft = similar_to(plain, 0.01)
        results = [
            each
            for _ in range(draws // 30)
            for each in headrace.generate(model, [prompt] * 30, max_new_tokens=length, draft=draft, **options)
        ]
    assert sum(rows) > 1.1 * length * draws  # Many drafted tokens were turned down.
    counts = collections.Counter(tuple(result.token_ids) for result in results)
    assert counts.keys() <= chances.keys()
    chi_squared = sum((counts[text] - draws * chance) ** 2 / (draws * chance) for text, chance in chances.items())
    assert chi_squared < 37.7  # One in a thousand, for 15 degrees of freedom.
