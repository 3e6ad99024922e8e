"""Timing answers to real prompts, and checking their tokens. Rates count decoding alone, after the first token."""

import time
from pathlib import Path

from benchmarks import decoding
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
        self.arrivals = []

    def put(self, tokens):
        self.arrivals.append((time.perf_counter(), tokens.flatten().tolist()))

    def end(self):
        pass

    def result(self, text):
        first, *later = self.arrivals[1:]
        tokens = [token for _, each in later for token in each]
        return {"rate": len(tokens) / (later[-1][0] - first[0]), "answers": [[text, first[1] + tokens]]}


def time_llama_cpp(path, budget, text, count):
    """It has no budget. It runs from its map, and the file's end is dropped before each token, untimed."""
    import torch

    from benchmarks.llama_cpp_model import LlamaCpp

    runs, prompt = [], ids_of(tokenizer_beside(path), text)
    for flash_attention in (True, False):
        model = LlamaCpp(path, repack=False, flash_attention=flash_attention)
        output, seconds = model(torch.tensor([prompt]), logits_to_keep=1), 0
        tokens = [int(output.logits[0, -1].argmax())]
        while len(tokens) < count:
            model.keep_only(budget)
            start = time.perf_counter()
            output = model(torch.tensor([tokens[-1:]]), output.past_key_values)
            tokens.append(int(output.logits[0, -1].argmax()))
            seconds += time.perf_counter() - start
        runs.append({"rate": (count - 1) / seconds, "answers": [[text, tokens]]})
        model.close()
    return max(runs, key=lambda run: run["rate"])


def check_answers(path, answers, tolerance):
    """Each token's logit in plain PyTorch, in fp32, must be the highest but for `tolerance`."""
    import torch
    from transformers import AutoModelForCausalLM

    path, tokenizer = Path(path), tokenizer_beside(path)
    if path.is_dir():
        plain = decoding.plain_model(path)
    else:
        plain = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    for text, tokens in {(text, tuple(tokens)) for text, tokens in answers}:
        ids = torch.tensor([[*ids_of(tokenizer, text), *tokens[:-1]]])
        with torch.no_grad():
            logits = plain(ids, logits_to_keep=len(tokens)).logits[0]
        if (gap := float((logits.amax(1) - logits[range(len(tokens)), tokens]).max())) > tolerance:
            raise RuntimeError(f"A token of the answer to {text[:40]!r} is {gap:.2g} below the best one.")
