"""Ten times the usual number of layers and tensors, with each layer so small that only the bookkeeping counts."""

import tempfile
import time

from benchmarks.harness import DATA, figure, in_new_process, memory_field, target

LAYERS = (32, 320)


def write(folder, layers):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(num_hidden_layers=layers, vocab_size=300, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)


def costs(folder, warm_up):
    import torch

    import headrace

    def timed(action):
        start = time.perf_counter()
        return action(), time.perf_counter() - start

    for each in (warm_up, folder):
        before = memory_field("VmRSS")
        model, loading = timed(lambda: headrace.load(each, budget="25%"))  # noqa: B023
        with torch.no_grad():
            passes = [timed(lambda: model(torch.tensor([[5]])))[1] for _ in range(5)]  # noqa: B023
        memory = memory_field("VmRSS") - before
        saving = timed(lambda: headrace.save(model, f"{each}/copy"))[1]  # noqa: B023
    return {"load": loading, "pass": min(passes), "save": saving, "memory": memory / 1e9}


def run():
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as root:
        for layers in (2, *LAYERS):
            in_new_process(write, f"{root}/{layers}", layers)
        few, many = (in_new_process(costs, f"{root}/{layers}", f"{root}/2") for layers in LAYERS)
    for name in few:
        figure(
            f"Mixtral of {LAYERS[0]} and {LAYERS[1]} layers: {name}",
            f"{few[name]:.3f} and {many[name]:.3f} {'GB' if name == 'memory' else 's'}",
        )
        target("  growth", many[name] / few[name], at_most=12)
