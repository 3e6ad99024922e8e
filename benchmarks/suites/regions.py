"""Regional compilation, against accelerate's and against compiling the whole model."""

import statistics
import tempfile
import time

from benchmarks import decoding
from benchmarks.decoding import checked, error_of, plain_model
from benchmarks.harness import DATA, figure, in_new_process, target
from benchmarks.models import llama_folder


def compiled(model, way):
    import torch

    if way == "whole":
        return torch.compile(model)
    if way == "accelerate":
        from accelerate.utils import compile_regions
    else:
        from headrace import compile_regions
    return compile_regions(model)


def subject(name):
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval(), decoding.tokens(512).view(4, 128)
    return plain_model(name), decoding.tokens(32)


def first_call(name, way):
    import torch

    model, ids = subject(name)
    with torch.no_grad():
        expected = model(ids, use_cache=False).logits
        start = time.perf_counter()
        logits = compiled(model, way)(ids, use_cache=False).logits
    return {"seconds": time.perf_counter() - start, "error": error_of(logits, expected)}


def steady(name):
    import torch

    model, ids = subject(name)
    models = {way: compiled(model, way) for way in ("whole", "ours")}
    seconds = {way: [] for way in models}
    for _ in range(8):
        for way, each in models.items():
            start = time.perf_counter()
            with torch.no_grad():
                each(ids, use_cache=False)
            seconds[way].append(time.perf_counter() - start)
    return {way: statistics.median(times[1:]) for way, times in seconds.items()}


def next_token(folder):
    import headrace

    models = {"eager": headrace.load(folder), "compiled": headrace.load(folder, compile=True)}
    runs = [decoding.time_in_turns(models, folder) for _ in range(5)]
    return {way: statistics.median(checked(run[way], 1e-4) for run in runs) for way in models}


def with_empty_cache(function, *arguments):
    # Inductor keeps its precompiled headers in the temporary folder, whatever its cache is set to.
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        return in_new_process(function, *arguments, environment={"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder})


def run():
    folder = llama_folder()
    in_new_process(decoding.write_reference, folder)
    first = {way: checked(with_empty_cache(first_call, "gpt2", way), 1e-4) for way in ("ours", "accelerate", "whole")}
    figure("First call, GPT-2, 4 x 128", "; ".join(f"{way} {seconds:.1f} s" for way, seconds in first.items()))
    target("  speed against accelerate", first["accelerate"] / first["ours"], at_least=1)
    target("  speed against the whole model", first["whole"] / first["ours"], at_least=2)

    first = {way: checked(with_empty_cache(first_call, folder, way), 1e-4) for way in ("ours", "whole")}
    figure("First call, 22 layers, 32 tokens", "; ".join(f"{way} {seconds:.1f} s" for way, seconds in first.items()))
    target("  speed against the whole model", first["whole"] / first["ours"], at_least=4)

    times = in_new_process(steady, "gpt2")
    figure("Steady call, GPT-2, 4 x 128", f"{times['ours']:.3f} s; whole model {times['whole']:.3f} s")
    target("  time against the whole model", times["ours"] / times["whole"], at_most=1.1)

    times = in_new_process(next_token, folder)
    figure(
        "Next token, 1.1B resident as bf16", f"{times['compiled'] * 1e3:.1f} ms; eager {times['eager'] * 1e3:.1f} ms"
    )
    target("  speed against eager", times["eager"] / times["compiled"], at_least=1.1)
