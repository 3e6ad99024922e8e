"""Timing answers to real prompts, and checking their tokens. Rates count decoding alone, after the first token."""

import itertools
import tempfile
import time
from pathlib import Path

from benchmarks import decoding
from benchmarks.harness import DATA, drop_from_page_cache
from benchmarks.prompts import chat

NEW_TOKENS = 96


def cold_model(path, budget, **options):
    """Direct reads never find a byte in the page cache, however much memory the machine has free."""
    import headrace

    return headrace.load(path, budget=budget, io="direct", **options)


def tokenizer_beside(path):
    from transformers import AutoTokenizer

    import headrace

    return AutoTokenizer.from_pretrained(path) if Path(path).is_dir() else headrace.load_tokenizer(path)


def ids_of(tokenizer, text):
    return tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, return_dict=True)["input_ids"]


def time_answers(model, texts, count=NEW_TOKENS, **options):
    """The prompts must all fit into the first pass, which is the one that is left out."""
    import headrace

    passes, firsts, start = [], {}, {}

    def note_text(index, _):
        if not firsts:
            start.update(bytes=headrace.stats(model).bytes_read, time=passes[-1])
        firsts.setdefault(index, len(passes))

    with model.register_forward_hook(lambda *_: passes.append(time.perf_counter())):
        results = headrace.generate(model, list(map(chat, texts)), max_new_tokens=count, on_text=note_text, **options)
    seconds = time.perf_counter() - start["time"]
    if len(set(firsts.values())) > 1:
        raise RuntimeError("The prompts did not begin together, so their first tokens cannot be left out.")
    tokens = sum(len(result.token_ids) - 1 for result in results)
    return {
        "rate": tokens / seconds,
        "tokens_per_pass": tokens / (len(passes) - firsts[0]),
        "bytes": (headrace.stats(model).bytes_read - start["bytes"]) / tokens,
        "answers": [[text, result.token_ids] for text, result in zip(texts, results, strict=True)],
    }


class Clock:
    """As the streamer of transformers' `generate`, it notes when tokens come. The first that it gets are the prompt."""

    def __init__(self):
        self.arrivals, self.untimed = [], 0

    def put(self, tokens):
        self.arrivals.append((time.perf_counter() - self.untimed, tokens.flatten().tolist()))

    def end(self):
        pass

    def result(self, text):
        first, *later = self.arrivals[1:]
        tokens = [token for _, each in later for token in each]
        return {"rate": len(tokens) / (later[-1][0] - first[0]), "answers": [[text, first[1] + tokens]]}


def time_llama_cpp(path, budget, text, count, drafted=0):
    """It has no budget. It runs from its map, and the file's end is dropped before each pass, untimed. Each pass checks
    up to `drafted` tokens from llama-cpp-python's own look-up."""
    import numpy
    import torch
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    from benchmarks.llama_cpp_model import LlamaCpp

    tokenizer, model = tokenizer_beside(path), LlamaCpp(path, repack=False)
    look_up = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=drafted)
    prompt, seconds = ids_of(tokenizer, text), 0
    tokens = [int(model(torch.tensor([prompt]), logits_to_keep=1).logits[0, -1].argmax())]
    while len(tokens) < count and tokens[-1] != tokenizer.eos_token_id:
        model.keep_only(budget)
        start = time.perf_counter()
        guesses = look_up(numpy.array(prompt + tokens)).tolist()[: count - len(tokens) - 1]
        chosen = model(torch.tensor([tokens[-1:] + guesses]), len(prompt) + len(tokens) - 1).logits[0].argmax(1)
        for token, guess in zip(chosen.tolist(), [*guesses, None], strict=True):
            tokens.append(token)
            if token != guess or token == tokenizer.eos_token_id:
                break
        seconds += time.perf_counter() - start
    model.close()
    return {"rate": (len(tokens) - 1) / seconds, "answers": [[text, tokens]]}


def llama_cpp_with_drafts(path, budget, text):
    """At the better of two lengths of draft. The first is its default."""
    return max((time_llama_cpp(path, budget, text, NEW_TOKENS, each) for each in (10, 24)), key=lambda run: run["rate"])


def accelerate_with_draft(folder, draft, budget, dtype, settings, text, count=NEW_TOKENS):
    """With transformers' `assistant_model`. The budget is charged a byte for each weight of that model, since ours
    rests in int8. The files leave the page cache before each pass, untimed."""
    import torch

    assistant = decoding.plain_model(draft, dtype)
    assistant.generation_config.update(**settings)
    room = budget - assistant.num_parameters()
    clock, ids = Clock(), torch.tensor([ids_of(tokenizer_beside(folder), text)])
    with tempfile.TemporaryDirectory(dir=DATA) as offload_folder:
        model = decoding.accelerate_model(folder, room, dtype, offload_folder)
        # With its first weight on the disk, the model names "meta" as its device, and `generate` sends guesses there.
        type(model).device = torch.device("cpu")

        def drop(*_):
            start = time.perf_counter()
            for each in (folder, offload_folder):
                drop_from_page_cache(each)
            clock.untimed += time.perf_counter() - start

        with torch.inference_mode(), model.register_forward_pre_hook(drop):
            model.generate(ids, max_new_tokens=count, assistant_model=assistant, streamer=clock)
    return clock.result(text)


def check_answers(path, answers, tolerance):
    """Each token's logit in plain PyTorch, in fp32, must be the highest but for `tolerance`. An answer is a
    question or a prompt's ids, and the tokens that followed."""
    import torch

    plain, tokenizer = decoding.plain_model(path), tokenizer_beside(path)
    for text, tokens in (each for each, _ in itertools.groupby(sorted(answers))):
        ids = torch.tensor([[*(ids_of(tokenizer, text) if isinstance(text, str) else text), *tokens[:-1]]])
        with torch.no_grad():
            logits = plain(ids, logits_to_keep=len(tokens)).logits[0]
        if (gap := float((logits.amax(1) - logits[range(len(tokens)), tokens]).max())) > tolerance:
            raise RuntimeError(f"A token of the answer to {text[:40]!r} is {gap:.2g} below the best one.")
