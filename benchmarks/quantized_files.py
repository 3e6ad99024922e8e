"""SmolLM2-1.7B-Instruct in each quantized layout, with the logits that its values give in plain PyTorch.

The makers' layouts are written as the tests write them: each value is rounded to the nearest code, with no calibration,
and the embedding table stays in bf16.
"""

import json
import shutil
import sys
from pathlib import Path

from benchmarks import decoding
from benchmarks.harness import DATA, ROOT, in_new_process
from benchmarks.llama_cpp_files import MODEL
from benchmarks.models import generated, published

# Each name here, and the name of its writer in tests/support/quantized_layouts.py. headrace writes its own two.
FOUR_BITS = {
    "int4": None,
    "gptq": "gptq-g128",
    "gptq-act-order": "gptq-g128-act-order",
    "awq": "awq-g128",
    "w4a16": "ct-int4-g128",
    "nvfp4": "ct-nvfp4-weights-only",
    "mxfp4": "ct-mxfp4",
    "nf4": "bnb-nf4-double",
    "fp4": "bnb-fp4",
}
EIGHT_BITS = {
    "int8": None,
    "fp8-block": "fp8-block",
    "fp8-rows": "ct-fp8-rows",
    "w8a8": "ct-int8",
    "w8a16": "ct-int8-packed-g128",
    "llm-int8": "bnb-int8",
    "gptq-8": "gptq-int8-g128",
}
WRITERS = FOUR_BITS | EIGHT_BITS
LARGEST_FILE_BYTES = 6 * 10**9


def layout_called(name):
    sys.path.append(str(ROOT / "tests"))
    from support.quantized_layouts import LAYOUTS

    return LAYOUTS[WRITERS[name]]


def folder_name(name):
    return f"smollm2-1.7b-{name}"


def original_folder():
    return published(MODEL)


def write_reference(folder, values_of):
    """Saves the logits that the model in `folder` must give, whose weights are `values_of(name, tensor)` of the
    original's. It holds one block at a time."""
    import torch
    from safetensors import safe_open
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(original_folder())
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)

    def fill(module, prefix):
        with safe_open(original_folder() / "model.safetensors", "pt") as file:
            values = {key: values_of(prefix + key, file.get_tensor(prefix + key)) for key in module.state_dict()}
        module.load_state_dict(values, assign=True)

    def empty(block, *_):
        block.to("meta")

    fill(model.model.embed_tokens, "model.embed_tokens.")
    fill(model.model.norm, "model.norm.")
    model.tie_weights()
    for index, block in enumerate(model.model.layers):
        block.register_forward_pre_hook(lambda block, _, index=index: fill(block, f"model.layers.{index}."))
        block.register_forward_hook(empty)
    with torch.no_grad():
        logits = model(decoding.text_for(model)).logits
    torch.save({"next": logits[0, -1].clone()}, decoding.reference_file(folder))


def write_original_reference():
    write_reference(original_folder(), lambda _, tensor: tensor.float())


def save(folder, tensors, config, layout):
    from safetensors.torch import save_file

    Path(folder).mkdir(parents=True)
    save_file(
        {name: x.contiguous() for name, x in tensors.items()}, Path(folder, "model.safetensors"), {"format": "pt"}
    )
    Path(folder, "config.json").write_text(json.dumps(config | {"quantization_config": layout.declare()}, indent=2))


def write_makers_layout(folder, name):
    layout, stored = layout_called(name), {}

    def values_of(key, tensor):
        parts, values = layout.quantize(tensor) if key.endswith("_proj.weight") else ({"weight": tensor}, tensor)
        stored.update({key.removesuffix("weight") + part: data for part, data in parts.items()})
        return values.float()

    write_reference(folder_name(name), values_of)
    save(folder, stored, json.loads((original_folder() / "config.json").read_text()), layout)


def write_own_layout(folder, name):
    """The gguf package reads the blocks for the reference."""
    import gguf
    import torch
    from safetensors import safe_open

    import headrace

    headrace.save(headrace.load(original_folder(), budget="512MB"), folder, storage_dtype=name)
    with safe_open(Path(folder, "model.safetensors"), "pt") as file:

        def values_of(key, _):
            described, stored = file.metadata().get(f"headrace.blocks.tensor.{key}"), file.get_tensor(key)
            if not described:
                return stored.float()
            return torch.from_numpy(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[described.split()[0]]))

        write_reference(folder_name(name), values_of)


def written(name, write, *arguments):
    DATA.mkdir(parents=True, exist_ok=True)
    if not (DATA / name).exists() and shutil.disk_usage(DATA).free < LARGEST_FILE_BYTES:
        raise RuntimeError(f"{DATA} has no room for {name}. Delete some of its folders, or set HEADRACE_BENCH_DATA.")
    return generated(name, write, *arguments)


def layout_folder(name):
    """About 1 GB for 4 bits, 1.8 GB for 8, and 3.4 GB for "bf16"."""
    original = original_folder()
    if name != "bf16":
        return written(folder_name(name), write_makers_layout if WRITERS[name] else write_own_layout, name)
    if not decoding.reference_file(original).exists():
        in_new_process(write_original_reference)
    return original


def write_large_model(folder):
    """Every block has the same random values, which saves writing time and no reading."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=32, vocab_size=128256, dtype="bfloat16", **sizes)
    config.architectures = [LlamaForCausalLM.__name__]
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    layout, stored, by_role = layout_called("nf4"), {}, {}
    for name, shape in shapes.items():
        role = name.split(".")[-2]
        if role not in by_role:
            tensor = torch.empty(shape, dtype=torch.bfloat16).normal_(1 if len(shape) == 1 else 0, 0.02)
            by_role[role] = layout.quantize(tensor)[0] if role.endswith("_proj") else {"weight": tensor}
        stored |= {name.removesuffix("weight") + part: data.clone() for part, data in by_role[role].items()}
    save(folder, stored, config.to_diff_dict(), layout)


def large_folder():
    """Llama 3 8B's sizes in NF4, with the embedding table and the output layer in bf16 (5.7 GB)."""
    return written("llama-8b-nf4", write_large_model)
