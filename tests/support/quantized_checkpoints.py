"""Small models that are written as quantized checkpoints, and left with the values that those hold."""

import json
import re

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

import headrace
from support import quantized_formulas as formulas
from support import quantized_makers as makers
from support.quantized_layouts import LAYOUTS, Layout

# What quantizers take: the projections of attention and of the experts, but no router, embedding or output.
_PROJECTION = re.compile(r"\.(\w+_proj|w[123])\.weight$")


def uneven_matrix(rows, columns, dtype=torch.bfloat16):
    """Its rows and its runs of columns differ in size, so a scale that is read from the wrong place shows."""
    draw = torch.Generator().manual_seed(rows + columns)
    sizes = 0.3 + torch.rand(rows, 1, generator=draw), 0.3 + torch.arange(columns) // 16 % 5 / 4
    return (0.05 * torch.randn(rows, columns, generator=draw) * sizes[0] * sizes[1]).to(dtype)


def tiny_model(kind="llama", width=128, hidden=256, layers=2, **options):
    """A float32 model whose values are all bfloat16's. `kind` is llama, mixtral, qwen3_moe or gpt_oss."""
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "vocab_size": 300}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "tie_word_embeddings": False}
    if kind != "llama":
        sizes |= {"num_experts" if kind == "qwen3_moe" else "num_local_experts": 4, "num_experts_per_tok": 2}
    if kind == "qwen3_moe":
        sizes["moe_intermediate_size"] = hidden
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **sizes | options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.05 * torch.randn_like(parameter)).bfloat16())
    return model.eval()


def _quantize_layers(tensors, layout_of):
    """The tensors of the checkpoint, its metadata, and the values that it holds. `layout_of` may give None."""
    stored, values, layers = {}, {}, {}
    for name, tensor in tensors.items():
        layout = layout_of(name)
        if layout is None:
            stored[name], values[name] = tensor, tensor.float()
            continue
        prefix = name.removesuffix("weight")
        parts, values[name] = layout.quantize(tensor)
        stored |= {prefix + part: data for part, data in parts.items()}
        layers.setdefault(layout, []).append(prefix.removesuffix("."))
    metadata = {"format": "pt"}
    for layout, names in layers.items():
        markers, described = layout.mark(names)
        stored, metadata = stored | markers, metadata | described
    return stored, metadata, values


def _save(tensors, folder, metadata=None):
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata or {"format": "pt"})


def _declare(folder, declaration, **changes):
    path = folder / "config.json"
    config = (json.loads(path.read_text()) if path.exists() else {}) | changes
    if declaration is not None:
        config["quantization_config"] = declaration
    if config:
        path.write_text(json.dumps(config, indent=2))


def _layout(layout):
    return layout if isinstance(layout, Layout) else LAYOUTS[layout]


def write_module(module, layout, folder, dtype=torch.bfloat16):
    """Writes a module with its linear layers quantized from `dtype`, and gives it their values. Returns the module."""
    layout = _layout(layout)
    linear = {f"{name}.weight".lstrip(".") for name, part in module.named_modules() if isinstance(part, nn.Linear)}
    tensors = {name: tensor.to(dtype) for name, tensor in module.state_dict().items()}
    stored, metadata, values = _quantize_layers(tensors, lambda name: layout if name in linear else None)
    folder.mkdir(parents=True, exist_ok=True)
    _save(stored, folder, metadata)
    _declare(folder, layout.declare())
    module.load_state_dict(values)
    return module


def _rewrite(model, folder, rewrite, declaration, dtype):
    # The names are those of published checkpoints, in which each expert has tensors of its own.
    model.save_pretrained(folder)
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
    stored, metadata, values = rewrite(tensors)
    (folder / "model.safetensors").unlink()
    plain = type(model).from_pretrained(None, config=model.config, state_dict=values, dtype=torch.float32)
    _save(stored, folder, metadata)
    _declare(folder, declaration, dtype=str(dtype).removeprefix("torch."))
    return plain.eval()


def write_model(model, layout, folder, dtype=torch.bfloat16, exceptions=None, declaration=None):
    """Writes a transformers model with its projections quantized. Returns a float32 model of the values written.

    `exceptions` maps a part of a name to another layout, or to None for layers that stay plain.
    """

    def layout_of(name):
        chosen = next((other for part, other in (exceptions or {}).items() if part in name), layout)
        return _layout(chosen) if chosen and _PROJECTION.search(name) else None

    declaration = declaration or _layout(layout).declare()
    return _rewrite(model, folder, lambda tensors: _quantize_layers(tensors, layout_of), declaration, dtype)


def write_mixed_model(model, folder):
    """With compressed-tensors' fp8 in attention, its NVFP4 in the MLPs, and one projection left plain."""
    schemes = (
        makers.compressed_scheme("FP8_DYNAMIC", ["re:.*self_attn.*"]),
        makers.compressed_scheme("NVFP4A16", ["re:.*(mlp|block_sparse_moe).*"]),
    )
    plain = "model.layers.0.self_attn.o_proj"
    declaration = makers.compressed_declaration(*schemes)
    declaration["ignore"].append(plain)
    exceptions = {plain: None, "self_attn": "ct-fp8-rows"}
    return write_model(model, "ct-nvfp4-weights-only", folder, exceptions=exceptions, declaration=declaration)


def _modelopt_experts(name, stack):
    """ModelOpt quantizes a stack of [experts, inputs, outputs] transposed, and then transposes its tensors back."""
    parts, values = formulas.modelopt_nvfp4(stack.mT.flatten(0, 1))
    codes, scales, values = (
        x.unflatten(0, (len(stack), -1)).mT for x in (parts["weight"], parts["weight_scale"], values)
    )
    return {name: codes, f"{name}_weight_scale": scales, f"{name}_weight_scale_2": parts["weight_scale_2"]}, values


def _mxfp4_experts(name, stack):
    blocks, scales, values = makers.gpt_oss_experts(stack)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def write_gpt_oss(model, folder, layout="mxfp4"):
    """With its experts in "mxfp4" or "modelopt-nvfp4". Returns a float32 model of the values written."""

    def rewrite(tensors):
        stored, values = {}, {}
        for name, tensor in tensors.items():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                parts, values[name] = (_mxfp4_experts if layout == "mxfp4" else _modelopt_experts)(name, tensor)
                stored |= parts
            else:
                stored[name], values[name] = tensor, tensor.float()
        return stored, None, values

    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    own = {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    return _rewrite(model, folder, rewrite, own if layout == "mxfp4" else LAYOUTS[layout].declare(), torch.bfloat16)


def streamed_linear(like, folder, **options):
    """A layer of the sizes of `like`, from a checkpoint that calls it "0"."""
    with headrace.init_empty_weights():
        empty = nn.Sequential(nn.Linear(like.in_features, like.out_features, like.bias is not None))
    return headrace.stream(empty, folder, **{"budget": "4MB"} | options)[0].requires_grad_(False)


def assert_same_values(actual, expected):
    """To float32's last bits, which depend on the order in which a value's scales are multiplied."""
    torch.testing.assert_close(actual.detach().clone(), expected.detach(), rtol=4e-7, atol=0)
