"""Narrow storage and accelerate's own calls, against accelerate; and the cost of importing."""

import compileall
import importlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import decoding
from benchmarks.decoding import TOLERANCES, checked, plain_model
from benchmarks.harness import DATA, ROOT, figure, in_new_process, target
from benchmarks.models import llama_config, llama_folder

OURS, THEIRS = "headrace.compat.accelerate", "accelerate"


def layerwise(folder):
    import torch
    from transformers import AutoModelForCausalLM

    def cast(library, dtype):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        importlib.import_module(f"{library}.big_modeling").attach_layerwise_casting_hooks(
            model, torch.float8_e4m3fn, dtype
        )
        return model

    models = {"ours": cast(OURS, torch.float32), "plain": plain_model(folder, "bfloat16")}
    models |= {"float32": cast(THEIRS, torch.float32), "bfloat16": cast(THEIRS, torch.bfloat16)}
    return decoding.time_in_turns(models, folder, dict.fromkeys(["ours", *TOLERANCES], "cast"))


def narrow_and_cold(folder, budget_bytes):
    import headrace

    # Narrowed weights rest in a file with no name, which cannot be dropped from the page cache, so none may enter it.
    model = headrace.load(folder, budget=budget_bytes, storage_dtype="fp8", io="direct")
    return decoding.time_next_token(model, folder, "cold", [folder], charge_drop=True, rounding="scaled")


def dispatched(library, folder, budget_bytes):
    import torch
    from transformers import AutoModelForCausalLM

    api = importlib.import_module(library)
    with api.init_empty_weights():
        model = AutoModelForCausalLM.from_config(llama_config(), dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory(dir=DATA) as offload:
        api.load_checkpoint_and_dispatch(model, folder, "auto", {"cpu": budget_bytes}, ["LlamaDecoderLayer"], offload)
        return decoding.time_next_token(model, folder, "cold", [folder, offload], charge_drop=library == OURS)


def import_cost(statement):
    """The median share that it adds to importing torch, each time in a new process."""
    code = (
        f"import time\nt = time.perf_counter\na = t()\nimport torch\nb = t()\n{statement}\nprint((t() - b) / (b - a))"
    )
    # As pip does when it installs a package.
    compileall.compile_dir(ROOT / "python", quiet=1)
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def perplexities():
    import torch
    from transformers import AutoTokenizer

    import headrace

    name = "openai-community/gpt2"
    text = Path(__file__).parents[1].joinpath("perplexity.txt").read_text()
    ids = AutoTokenizer.from_pretrained(name)(" ".join(text.split()), return_tensors="pt").input_ids
    with torch.no_grad():
        models = (plain_model(name), headrace.load(name, storage_dtype="fp8"))
        return [float(model(ids, labels=ids).loss.exp()) for model in models]


def run():
    folder = llama_folder()
    size = (folder / "model.safetensors").stat().st_size
    for rounding in (None, "cast", "scaled"):
        in_new_process(decoding.write_reference, folder, rounding)

    times = in_new_process(layerwise, folder)
    ours = checked(times["ours"], 1e-4)
    theirs, dtype = min((checked(times[dtype], tolerance), dtype) for dtype, tolerance in TOLERANCES.items())
    plain = checked(times["plain"], TOLERANCES["bfloat16"])
    figure("Next token, fp8 layerwise casting", f"{ours * 1e3:.0f} ms; accelerate ({dtype}) {theirs * 1e3:.0f} ms")
    target("  speed against accelerate", theirs / ours, at_least=25)
    target(f"  speed against resident bfloat16 ({plain * 1e3:.0f} ms)", plain / ours, at_least=1)

    ours = checked(in_new_process(narrow_and_cold, folder, size // 4), TOLERANCES["float32"])
    theirs, dtype = decoding.best_accelerate_offload(folder, size // 4)["cold"]
    figure(
        "Next token, fp8 storage, 25% budget, cold",
        f"{ours * 1e3:.0f} ms; accelerate ({dtype}, no fp8) {theirs * 1e3:.0f} ms",
    )

    ours, theirs = (checked(in_new_process(dispatched, library, folder, size // 2), 0.1) for library in (OURS, THEIRS))
    figure(
        "Next token, load_checkpoint_and_dispatch, 50%, cold", f"{ours * 1e3:.0f} ms; accelerate {theirs * 1e3:.0f} ms"
    )
    target("  speed against accelerate", theirs / ours, at_least=1.5)

    everything = "import headrace.compat.accelerate, headrace.compat.diffusers\nfrom headrace import *"
    target(
        "Importing every public name at once, over importing torch", 100 * import_cost(everything), at_most=5, unit="%"
    )

    try:
        wide, narrow = in_new_process(perplexities)
    except RuntimeError as error:
        figure("Perplexity of GPT-2", f"not measured: {str(error).splitlines()[-1][:100]}")
    else:
        figure("Perplexity of GPT-2, scaled fp8", f"{narrow:.2f}; fp32 {wide:.2f}")
        target("  change", 100 * abs(narrow / wide - 1), at_most=2, unit="%")
