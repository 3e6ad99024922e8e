"""GPT-2 small under 128 MB: the C++ example against Python, and against transformers with accelerate."""

import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

from benchmarks.harness import DATA, ROOT, figure, fill_page_cache, import_now, target
from benchmarks.models import real_gpt2_folder

BUDGET, PROMPT, TOKENS, RUNS = "128MB", [7454, 2402, 257, 640], 32, 5


def generate(way, folder, offload_folder):
    """As the C++ program does, it prints each token as it comes. An empty line first says that the imports are over."""
    import torch
    import transformers

    import_now(transformers.GPT2LMHeadModel, transformers.AutoModelForCausalLM)
    if way == "headrace":
        from headrace import load

        print(flush=True)
        model = load(folder, budget=BUDGET)
    else:
        import accelerate  # noqa: F401

        from benchmarks.decoding import accelerate_model

        print(flush=True)
        model = accelerate_model(folder, BUDGET, "float32", offload_folder)
    ids, cache = torch.tensor([PROMPT]), None
    with torch.inference_mode():
        for _ in range(TOKENS):
            output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.past_key_values
            print(ids.item(), flush=True)


def watch(command):
    """The tokens, and the seconds for the imports, from there to the first token, and between the later ones."""
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        arrivals = [(line.strip(), time.perf_counter()) for line in process.stdout]
    if process.returncode != 0:
        raise RuntimeError(f"{command} failed.")
    imported = start if arrivals[0][0] else arrivals.pop(0)[1]
    tokens, times = zip(*arrivals, strict=True)
    return tokens, imported - start, times[0] - imported, statistics.median(b - a for a, b in pairwise(times[3:]))


def run():
    folder = real_gpt2_folder()
    fill_page_cache(folder)
    with tempfile.TemporaryDirectory(dir=DATA) as offload_folder:
        commands = {"C++": [ROOT / "build/examples/generate", folder, BUDGET, *map(str, [TOKENS, *PROMPT])]}
        commands |= {
            way: [sys.executable, "-m", __name__, way, folder, offload_folder] for way in ("headrace", "accelerate")
        }
        runs = [{way: watch(command) for way, command in commands.items()} for _ in range(RUNS)]
    if len({result[0] for each in runs for result in each.values()}) != 1:
        raise RuntimeError(f"The programs gave different tokens: {runs}")
    imports, first, later = (
        {way: statistics.median(each[way][i] for each in runs) for way in commands} for i in (1, 2, 3)
    )
    for way in commands:
        times = f"then the first token {first[way]:.2f} s; each further {later[way] * 1e3:.1f} ms"
        figure(f"GPT-2 small, {BUDGET}, {way}", f"imports {imports[way]:.2f} s; {times}")
    target("  a token in C++, against Python's time", later["C++"] / later["headrace"], at_most=1)
    target("  Python's first token, against accelerate's time", first["headrace"] / first["accelerate"], at_most=1)


if __name__ == "__main__":
    generate(*sys.argv[1:])
