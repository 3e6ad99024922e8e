"""`generate` against transformers' own decoding: prompts, batches, settings, text and bad input."""

import copy
import functools
import gc
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import headrace
from support.generating import (
    assert_generates_as,
    byte_tokenizer,
    clocks,
    count_passes,
    plain_decoding,
    prompt_rows,
    random_prompts,
    rows_of_passes,
    saved_pair,
)
from support.models import transformers_model


@pytest.fixture
def pair(tmp_path):
    return saved_pair(tmp_path, budget="200KB")


def tokens_of(model, prompts, count=6, **options):
    return [result.token_ids for result in headrace.generate(model, prompts, max_new_tokens=count, **options)]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral", "t5"])
def test_prompts_of_any_length_share_passes_and_come_back_in_order(kind, tmp_path):
    plain, model = saved_pair(tmp_path, kind, budget="300KB")
    passes = count_passes(model)
    results = assert_generates_as(plain, model, random_prompts(20, 1, 7, 13), 8, draft=None)
    assert len(passes) == 8
    assert {result.finish_reason for result in results} == {"length"}


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01), ("float64", 1e-6)])
def test_other_dtypes(dtype, tolerance, tmp_path):
    plain, model = saved_pair(tmp_path, dtype=dtype)
    assert_generates_as(plain.to(getattr(torch, dtype)), model, random_prompts(9, 4), 2, tolerance)


def test_an_ordinary_model_and_a_compiled_one(pair):
    plain, model = pair
    assert_generates_as(plain, plain, random_prompts(9, 4), 3)
    compiled = headrace.compile_regions(model, backend="aot_eager")
    for seed in range(2):
        assert_generates_as(plain, compiled, random_prompts(9 + seed, 4), 3)
        assert_generates_as(plain, compiled, random_prompts(3 + seed), 3)
    block = headrace.compile_report(compiled)[0]
    assert (block.fallback, block.breaks) == (None, [])
    assert 0 < block.graphs <= 3 < block.calls
    assert model.config._attn_implementation == "sdpa"


def test_texts_chats_and_token_ids_with_the_tokenizer_beside_the_model(pair):
    plain, model = pair
    tokenizer = byte_tokenizer()
    ids = tokenizer("Q: é A:").input_ids
    prompts = ["Q: é A:", [{"role": "user", "content": "é"}], ids, torch.tensor(ids)]
    pieces = [[] for _ in prompts]
    results = headrace.generate(model, prompts, max_new_tokens=40, on_text=lambda n, text: pieces[n].append(text))
    wanted = plain_decoding(plain, ids, 40)[0]
    for result, own in zip(results, pieces, strict=True):
        assert (result.token_ids, result.text, "".join(own)) == (wanted, tokenizer.decode(wanted), result.text)
        assert len(own) > 5
    assert headrace.generate(model, []) == []


def test_an_end_token_or_a_stop_string_ends_one_text_and_makes_room_for_the_next(pair, monkeypatch):
    plain, model = pair
    monkeypatch.setattr("headrace.generating.runner._MOST_LOGIT_ROWS", 2)
    prompts = random_prompts(5, 6, 7)
    wanted = [plain_decoding(plain, prompt, 12)[0] for prompt in prompts]
    end = next(token for token in wanted[0][1:] if token not in wanted[0][:1] + wanted[1] + wanted[2])
    model.generation_config.eos_token_id = [299, end]
    length = wanted[0].index(end) + 1
    with rows_of_passes(model) as rows:
        results = headrace.generate(model, prompts, max_new_tokens=12, draft=None)
    assert [result.token_ids for result in results] == [wanted[0][:length], *wanted[1:]]
    assert [result.finish_reason for result in results] == ["stop", "length", "length"]
    assert rows[: length + 1] == [5 + 6, *[2] * (length - 1), 1 + 7]

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer().backend_tokenizer)
    tokenizer.decode = lambda ids, **_: "".join(f"<{each}>" for each in ids)
    text, pieces = tokenizer.decode(wanted[1]), []
    stop = f"{wanted[1][3]}><{wanted[1][4]}"
    options = {"tokenizer": tokenizer, "stop": ["never", stop], "on_text": lambda _, piece: pieces.append(piece)}
    (result,) = headrace.generate(model, prompts[1:2], **options)
    assert (result.text, "".join(pieces), result.finish_reason) == (text.partition(stop)[0], result.text, "stop")


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7, "do_sample": True, "num_beams": 3},
        {"no_repeat_ngram_size": 1, "forced_eos_token_id": 9},
        {"begin_suppress_tokens": list(range(150)), "bad_words_ids": [[each] for each in range(200, 250)]},
        {"eos_token_id": list(range(300)), "min_new_tokens": 0, "max_length": 3},
        {"eos_token_id": list(range(150)), "min_new_tokens": 5},
        {"guidance_scale": 3.0},
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_models_generation_configuration_applies_with_and_without_drafts(pair, settings):
    plain, model = pair
    for each in pair:
        vars(each.generation_config).update(settings)
    prompts = random_prompts(5, 8)
    wanted = [plain_decoding(plain, prompt, 12)[0] for prompt in prompts]
    with clocks():
        assert tokens_of(model, prompts, 12, draft=None) == tokens_of(model, prompts, 12, draft=plain) == wanted


def test_the_last_of_a_wave_goes_on_rightly_when_the_others_have_ended(tmp_path):
    plain, model = saved_pair(tmp_path, dtype="float64")
    prompts = random_prompts(5, 6)
    first, second = (plain_decoding(plain, prompt, 30)[0] for prompt in prompts)
    plain.generation_config.eos_token_id = model.generation_config.eos_token_id = first[0]
    assert first[0] not in second
    wrong = transformers_model("gpt2")[0]
    with clocks():
        assert_generates_as(plain.double(), model, prompts, 30, draft=wrong)


def test_a_stop_string_may_be_a_special_token(pair):
    plain, model = pair
    wanted, tokenizer = plain_decoding(plain, [4, 5], 9)[0], byte_tokenizer()
    tokenizer.add_special_tokens({"sep_token": tokenizer.convert_ids_to_tokens(wanted[4])})
    (result,) = headrace.generate(model, [[4, 5]], tokenizer=tokenizer, stop=tokenizer.sep_token)
    assert (result.token_ids, result.finish_reason) == (wanted[: wanted.index(wanted[4]) + 1], "stop")


def test_an_error_in_the_first_pass_reaches_the_caller_and_autocast_may_come_and_go(pair):
    plain, model = pair
    errors = [RuntimeError("from a hook")]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    with model.lm_head.register_forward_hook(fail_once), pytest.raises(RuntimeError, match="from a hook"):
        tokens_of(model, [[4]])
    with torch.autocast("cpu"):
        assert_generates_as(plain, model, random_prompts(5), 1, tolerance=0.05)
    assert_generates_as(plain, model, random_prompts(500), 2)
    assert headrace.stats(model).bytes_written > 0


def test_longrope_switches_where_it_does_in_plain_decoding():
    torch.manual_seed(0)
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_type": "longrope", "rope_theta": 100.0}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    lengths = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
    config = transformers.Phi3Config(
        **sizes,
        **lengths,
        rope_parameters=factors,
        vocab_size=300,
        pad_token_id=0,
        eos_token_id=None,
        initializer_range=0.3,
    )
    plain = transformers.Phi3ForCausalLM(config).eval()
    with prompt_rows(4):
        assert_generates_as(plain, plain, random_prompts(5, 14, 30), 6)


def test_peft_models_and_a_generate_method_of_the_models_own(pair):
    plain, model = pair
    prompts = random_prompts(5)
    for config in (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules=["o_proj"],
            lora_alpha=64,
            init_lora_weights=False,
            alora_invocation_tokens=prompts[0][1:3],
        ),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False),
    ):
        tuned = peft.get_peft_model(copy.deepcopy(model), config).eval()
        if not config.is_prompt_learning:
            tuned.generation_config = transformers.GenerationConfig(suppress_tokens=list(range(0, 300, 2)))
        wanted = tuned.generate(input_ids=torch.tensor(prompts), max_new_tokens=6)[:, 5:].tolist()
        assert tokens_of(tuned, prompts) == wanted != tokens_of(plain, prompts)
    passes = count_passes(plain)
    stop = headrace.generate(model, prompts, max_new_tokens=9)[0].text.strip("\ufffd")[0]
    plain.generate = functools.partial(type(plain).generate, plain)
    (result,) = headrace.generate(plain, prompts, tokenizer=byte_tokenizer(), stop=stop)
    assert (result.finish_reason, len(passes) <= 10) == ("stop", True)
    plain.generate = lambda ids, **_: torch.cat([ids, ids.flip(1)], dim=1)
    assert tokens_of(plain, prompts) == [prompts[0][::-1]]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([5] * 2048, "2048 tokens, and this model's limit is 2048"),
        ([5, 300], "the token 300"),
        ([], "empty"),
        ([1.5], "a list of other things"),
        ({"role": "user", "content": "a"}, "of type dict"),
        ([{"content": "a"}], "no role"),
        ("\ud800", "tokenizer refuses"),
    ],
)
def test_a_bad_prompt_is_named_and_does_not_lose_the_others(pair, prompt, cause):
    plain, model = pair
    with pytest.raises(ValueError, match=cause):
        headrace.generate(model, [prompt])
    with pytest.warns(UserWarning, match=f"index 0 .*{cause}"):
        bad, good = headrace.generate(model, [prompt, [4, 5]], max_new_tokens=3)
    assert (bad.finish_reason, bad.token_ids, isinstance(bad.error, headrace.HeadraceError)) == ("error", [], True)
    assert (good.token_ids, good.error) == (plain_decoding(plain, [4, 5], 3)[0], None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompts": "a text"}, "Give a list"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 2}, "top_p is 2"),
        ({"seed": "1"}, "seed is '1'"),
        ({"stop": ["a", ""]}, "stop string is empty"),
        ({"stop": [5]}, "Give a text"),
        ({"tokenizer": "gpt2"}, "tokenizer is of type str"),
        ({"draft": 4}, "draft is of type int"),
        ({"model": torch.nn.Linear(2, 2)}, "does not continue text"),
    ],
)
def test_bad_arguments(pair, options, cause):
    with pytest.raises(ValueError, match=cause):
        headrace.generate(**{"model": pair[1], "prompts": ["a"]} | options)


def test_a_context_that_has_another_name_is_known_too():
    config = transformers.MptConfig(d_model=16, n_heads=2, n_layers=1, max_seq_len=32, vocab_size=300)
    with pytest.raises(ValueError, match="limit is 32"):
        headrace.generate(transformers.MptForCausalLM(config), [[5] * 50])


def test_the_context_cuts_a_text_short_with_a_warning(tmp_path):
    plain, model = saved_pair(tmp_path, "gpt2")
    with pytest.warns(UserWarning, match="room for 3 new"):
        assert tokens_of(model, [[5] * 125], 50) == [plain_decoding(plain, [5] * 125, 3)[0]]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_ctrl_c_in_any_layer_leaves_the_model_usable(kind, tmp_path, request):
    # A process that was started in the background ignores the signal.
    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    plain, model = saved_pair(tmp_path, kind, budget="200KB")
    prompts, calls = random_prompts(40, 5), []
    layer = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-2]

    def interrupt(*_):
        calls.append(1)
        if len(calls) in (1, 3, 7):
            os.kill(os.getpid(), signal.SIGINT)

    with layer.register_forward_hook(interrupt), clocks():
        for draft in (None, plain, "lookup"):
            with pytest.raises(KeyboardInterrupt):
                tokens_of(model, prompts, 30, draft=draft)
    assert_generates_as(plain, model, prompts, 5)


def test_threads_take_turns_a_callback_cannot_reenter_and_a_fork_starts_afresh(pair):
    plain, model = pair
    prompts = random_prompts(300, 6, 7, 8)
    wanted = [plain_decoding(plain, prompt, 6)[0] for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: tokens_of(model, [prompt])[0], prompts)) == wanted
    with pytest.raises(ValueError, match="its own callback"):
        tokens_of(model, prompts, on_text=lambda *_: tokens_of(model, prompts))
    assert tokens_of(model, prompts[:1]) == wanted[:1]
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)
        os._exit(int(tokens_of(model, prompts) != wanted))
    assert os.waitpid(child, 0)[1] == 0
    assert tokens_of(model, prompts) == wanted


@pytest.mark.parametrize("draft", ["auto", "self", "folder"])
def test_a_model_that_is_gone_frees_its_cache_and_its_draft(draft, tmp_path):
    budget = headrace.Budget("4MB")
    model = saved_pair(tmp_path, budget=budget)[1]
    tokens_of(model, random_prompts(30), draft=tmp_path if draft == "folder" else draft)
    watched = weakref.ref(model)
    del model
    gc.collect()
    gc.collect()
    assert (watched(), headrace.stats(budget).held_bytes) == (None, 0)
