"""Timing a language model a token at a time, and checking what it computed."""

import json
import statistics
import time
from pathlib import Path

from benchmarks.harness import DATA, drop_from_page_cache, files_in, fill_page_cache

CONTEXT, UNTIMED_STEPS, TIMED_STEPS = 8, 3, 9
# Of logits against those of plain PyTorch in float32 with the same weights, by the dtype that a model computes in.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}


def tokens(count, vocabulary=32000):
    import torch

    return torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(count))


def text_for(model):
    return tokens(CONTEXT + UNTIMED_STEPS + TIMED_STEPS, min(32000, model.config.vocab_size))


def error_of(values, reference):
    return float((values.float() - reference).norm() / reference.norm())


def plain_model(path, dtype="float32"):
    """Of a GGUF file, transformers dequantizes every weight with the gguf package."""
    from transformers import AutoModelForCausalLM

    if Path(path).suffix == ".gguf":
        return AutoModelForCausalLM.from_pretrained(Path(path).parent, gguf_file=Path(path).name, dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype)


def accelerate_model(folder, budget_bytes, dtype, offload_folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=getattr(torch, dtype),
        device_map="auto",
        max_memory={"cpu": budget_bytes},
        offload_folder=offload_folder,
    )


class Decoder:
    """Feeds a fixed text through a model's KV cache."""

    def __init__(self, model):
        import torch

        self.model, self.position, self.seconds = model, CONTEXT, []
        self.text = text_for(model)
        with torch.no_grad():
            self.output = model(self.text[:, :CONTEXT], use_cache=True)

    def step(self, before=None, charge_before=False):
        import torch

        start = time.perf_counter()
        if before:
            before()
        start = start if charge_before else time.perf_counter()
        with torch.no_grad():
            token = self.text[:, self.position : self.position + 1]
            self.output = self.model(token, past_key_values=self.output.past_key_values, use_cache=True)
        self.seconds.append(time.perf_counter() - start)
        self.position += 1

    def result(self, folder, rounding=None):
        """The median step, and the last logits' relative error against `write_reference`'s."""
        import torch

        error = error_of(self.output.logits[0, -1], torch.load(reference_file(folder, rounding))["next"])
        return {"seconds": statistics.median(self.seconds[UNTIMED_STEPS:]), "error": error}


def time_next_token(model, folder, cache, files, charge_drop=False, rounding=None):
    """`cache` is "cold" or "warm", for the folders in `files`. A model that reads ahead is charged for the time that
    dropping takes, since it goes on reading meanwhile."""
    prepare = drop_from_page_cache if cache == "cold" else fill_page_cache
    for each in files:
        prepare(each)
    decoder = Decoder(model)
    for _ in range(UNTIMED_STEPS + TIMED_STEPS):
        decoder.step((lambda: [prepare(each) for each in files]) if cache == "cold" else None, charge_drop)
    return decoder.result(folder, rounding)


def time_in_turns(models, folder, roundings=None):
    """Resident models take their steps in turn, so that a noisy moment falls on all of them. `roundings` says which
    have rounded weights, and how."""
    decoders = {name: Decoder(model) for name, model in models.items()}
    for _ in range(UNTIMED_STEPS + TIMED_STEPS):
        for decoder in decoders.values():
            decoder.step()
    return {name: decoder.result(folder, (roundings or {}).get(name)) for name, decoder in decoders.items()}


def reference_file(folder, rounding=None):
    return DATA / ".".join(filter(None, [Path(folder).name, rounding, "reference.pt"]))


def round_to_fp8(model, rounding):
    """In place, and still in fp32. "scaled" is headrace's storage, and "cast" is accelerate's layerwise casting."""
    import torch

    fp8, largest = torch.float8_e4m3fn, torch.finfo(torch.float8_e4m3fn).max
    for module in model.modules():
        if rounding == "cast" and isinstance(module, torch.nn.Linear):
            module.weight.data = module.weight.data.to(fp8).float()
        elif rounding == "scaled" and isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            scales = module.weight.data.abs().amax(1, keepdim=True) / largest
            module.weight.data = (module.weight.data / scales).clamp(-largest, largest).to(fp8).float() * scales


def write_reference(folder, rounding=None):
    """The logits of plain PyTorch in fp32. With `rounding`, its weights have the values that fp8 leaves them."""
    import torch

    if not reference_file(folder, rounding).exists():
        model = plain_model(folder)
        round_to_fp8(model, rounding)
        with torch.no_grad():
            logits = model(text_for(model)).logits
        torch.save({"next": logits[0, -1].clone()}, reference_file(folder, rounding))


def bytes_beyond(folder, budget_bytes):
    """The least that a token of a dense model must read. Its embedding table is only looked up in."""
    config = json.loads(Path(folder, "config.json").read_text())
    table_bytes = config["vocab_size"] * config["hidden_size"] * 2
    return sum(path.stat().st_size for path in files_in(folder)) - table_bytes - budget_bytes


def checked(result, tolerance):
    if not result["error"] <= tolerance:
        raise RuntimeError(f"The timed logits are off by {result['error']:.2g}, and {tolerance:g} is allowed.")
    return result["seconds"]


def time_headrace(folder, budget, cache):
    import headrace

    model, readings = headrace.load(folder, budget=budget), []
    model.register_forward_hook(lambda *_: readings.append(headrace.stats(model).bytes_read))
    result = time_next_token(model, folder, cache, [folder], charge_drop=True)
    read = (readings[-1] - readings[-1 - TIMED_STEPS]) / TIMED_STEPS
    return result | {"budget": headrace.stats(model).budget_bytes, "bytes": read}


def time_accelerate_offload(folder, budget_bytes, dtype, caches):
    import tempfile

    with tempfile.TemporaryDirectory(dir=DATA) as offload_folder:
        model = accelerate_model(folder, budget_bytes, dtype, offload_folder)
        return {cache: time_next_token(model, folder, cache, [folder, offload_folder]) for cache in caches}


def best_accelerate_offload(folder, budget_bytes, caches=("warm", "cold"), tolerance=0.1):
    """Seconds and dtype, warm and cold, of accelerate's disk offload in whichever dtype is faster. `tolerance` is for
    bfloat16."""
    from benchmarks.harness import in_new_process

    tolerances = TOLERANCES | {"bfloat16": tolerance}
    runs = {dtype: in_new_process(time_accelerate_offload, folder, budget_bytes, dtype, caches) for dtype in tolerances}
    return {
        cache: min((checked(run[cache], tolerances[dtype]), dtype) for dtype, run in runs.items()) for cache in caches
    }
