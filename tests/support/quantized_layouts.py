"""Every quantized layout that headrace reads, with its variants."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers as tf

from support import quantized_formulas as formulas
from support import quantized_makers as makers


@dataclass(frozen=True)
class Layout:
    # From a matrix of [outputs, inputs] to a layer's tensors, such as "qweight", and the float32 values that they hold.
    quantize: Callable
    # Gives config.json's `quantization_config`, or None.
    declare: Callable = lambda: None
    # From the names of the quantized layers to further tensors of the file, and its header's metadata.
    mark: Callable = lambda layers: ({}, {})


def _block_float8(block=(128, 128), scale_dtype=torch.float32):
    declared = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    if scale_dtype != torch.float32:
        declared["scale_fmt"] = "ue8m0"
    return Layout(partial(makers.block_float8, block=block, scale_dtype=scale_dtype), declared.copy)


def _compressed(preset, **changes):
    scheme = partial(makers.compressed_scheme, preset, **changes)
    return Layout(lambda matrix: makers.compressed(matrix, scheme()), lambda: makers.compressed_declaration(scheme()))


def _bitsandbytes(kind, double=False, block=64, storage=torch.uint8):
    def declare():
        options = {"quant_type": kind, "use_double_quant": double, "quant_storage": storage}
        return tf.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in options.items()}).to_dict()

    return Layout(partial(makers.bitsandbytes_4bit, kind=kind, double=double, block=block, storage=storage), declare)


def _gptq(bits=4, group_size=32, symmetric=True, act_order=False, version=1, **options):
    declared = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": symmetric, "desc_act": act_order}
    declared["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    options |= {"bits": bits, "group_size": group_size, "symmetric": symmetric, "act_order": act_order}
    return Layout(partial(formulas.gptq, version=version, **options), declared.copy)


def _awq(group_size, **options):
    declared = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return Layout(partial(formulas.awq, group_size=group_size, **options), declared.copy)


def _modelopt(algorithm, quantize, **declared):
    def with_input_scale(matrix):
        tensors, values = quantize(matrix)
        return tensors | {"input_scale": torch.tensor(0.37)}, values

    declared |= {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    return Layout(with_input_scale, declared.copy)


def _modelopt_rows(matrix):
    tensors, values = formulas.scaled_float8(matrix, by_row=True)
    return tensors | {"weight_scale": tensors["weight_scale"].flatten()}, values


def with_positive_rows(matrix):
    """Every third row is made positive, so that its groups' zero points are 0."""
    return torch.where(torch.arange(len(matrix))[:, None] % 3 == 0, matrix.abs(), matrix)


def _with_zeros_of_0(layout):
    return Layout(lambda matrix: layout.quantize(with_positive_rows(matrix)), layout.declare)


def _comfy_marker(layers):
    return {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}, {}


def _comfy_header(layers, kind="float8_e4m3fn"):
    described = {"format_version": "1.0", "layers": {name: {"format": kind} for name in layers}}
    return {}, {"_quantization_metadata": json.dumps(described)}


LAYOUTS = {
    "fp8-block": _block_float8(),
    "fp8-block-32x64": _block_float8((32, 64)),
    "fp8-block-e8m0": _block_float8(scale_dtype=torch.float8_e8m0fnu),
    "fp8-block-u8-scales": _block_float8(scale_dtype=torch.uint8),
    "fp8-block-fp4": Layout(makers.block_float4, _block_float8(scale_dtype=torch.uint8).declare),
    "comfy-marker": Layout(partial(formulas.scaled_float8, scale_name="scale_weight"), mark=_comfy_marker),
    "comfy-header": Layout(formulas.scaled_float8, mark=_comfy_header),
    "comfy-header-u8": Layout(partial(formulas.scaled_float8, label=torch.uint8), mark=_comfy_header),
    "comfy-header-e5m2": Layout(
        partial(formulas.scaled_float8, dtype=torch.float8_e5m2), mark=partial(_comfy_header, kind="float8_e5m2")
    ),
    "comfy-tensor": Layout(formulas.comfy_marked),
    "modelopt-fp8": _modelopt("FP8", formulas.scaled_float8),
    "modelopt-fp8-rows": Layout(
        _modelopt_rows, {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}.copy
    ),
    "modelopt-nvfp4": _modelopt("NVFP4", formulas.modelopt_nvfp4, group_size=16),
    "ct-int4": _compressed("W4A16", group_size=32),
    "ct-int4-g16": _compressed("W4A16", group_size=16),
    "ct-int4-g128": _compressed("W4A16"),
    "ct-int4-rows": _compressed("W4A16", strategy="channel", group_size=None),
    "ct-int4-asymmetric": _compressed("W4A16_ASYM", group_size=32),
    **{f"ct-int{bits}": _compressed(f"W{bits}A16", group_size=32) for bits in (2, 3, 5, 6, 7)},
    "ct-int2-asymmetric": _compressed("W2A16", group_size=32, symmetric=False),
    "ct-int8-packed": _compressed("W8A16", group_size=32),
    "ct-int8-packed-g128": _compressed("W8A16", strategy="group", group_size=128),
    "ct-int8-packed-asymmetric": _compressed("W8A16", group_size=32, symmetric=False),
    "ct-int8": _compressed("W8A8"),
    "ct-int8-asymmetric": _compressed("W8A8", symmetric=False),
    "ct-int8-tensor": _compressed("W8A8", strategy="tensor"),
    "ct-fp8": _compressed("FP8"),
    "ct-fp8-rows": _compressed("FP8_DYNAMIC"),
    "ct-fp8-block": _compressed("FP8_BLOCK"),
    "ct-nvfp4": _compressed("NVFP4"),
    "ct-nvfp4-weights-only": _compressed("NVFP4A16"),
    "ct-mxfp4": _compressed("MXFP4A16"),
    "bnb-nf4": _bitsandbytes("nf4"),
    "bnb-nf4-double": _bitsandbytes("nf4", double=True),
    "bnb-nf4-b128": _bitsandbytes("nf4", block=128),
    # A block is longer than the rows of the tests' matrices, and no multiple of them.
    "bnb-nf4-across-rows": _bitsandbytes("nf4", double=True, block=1024),
    "bnb-nf4-bf16-storage": _bitsandbytes("nf4", double=True, storage=torch.bfloat16),
    "bnb-fp4": _bitsandbytes("fp4"),
    "bnb-fp4-double": _bitsandbytes("fp4", double=True),
    "bnb-int8": Layout(makers.bitsandbytes_int8, lambda: tf.BitsAndBytesConfig(load_in_8bit=True).to_dict()),
    "gptq": _gptq(),
    "gptq-g16": _gptq(group_size=16),
    "gptq-g128": _gptq(group_size=128),
    "gptq-g128-act-order": _gptq(group_size=128, act_order=True),
    "gptq-int8-g128": _gptq(8, group_size=128),
    "gptq-one-group": _gptq(group_size=-1),
    "gptq-asymmetric": _gptq(symmetric=False),
    "gptq-zeros-of-0": _with_zeros_of_0(_gptq(symmetric=False)),
    "gptq-act-order": _gptq(symmetric=False, act_order=True),
    "gptq-bf16-scales": _gptq(scale_dtype=torch.bfloat16),
    **{f"gptq-int{bits}": _gptq(bits, symmetric=False) for bits in (2, 3, 8)},
    **{f"gptq-int{bits}-zeros-of-0": _with_zeros_of_0(_gptq(bits, symmetric=False)) for bits in (2, 3, 8)},
    "gptq-v2": _with_zeros_of_0(_gptq(symmetric=False, version=2)),
    "gptq-v2-int3-act-order": _gptq(3, symmetric=False, act_order=True, version=2),
    "awq": _awq(32),
    "awq-g128": _awq(128),
    "awq-bf16-scales": _awq(32, scale_dtype=torch.bfloat16),
}

# One of each family, for the quick tests.
SAMPLE = ["fp8-block", "comfy-header", "ct-int4-asymmetric", "ct-nvfp4", "bnb-nf4-double", "gptq-act-order", "awq"]
