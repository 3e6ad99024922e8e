"""Matrices that are quantized and dequantized by the makers' own libraries.

Each function takes a matrix of [outputs, inputs], and returns the tensors of a layer, by the last part of their names,
and the float32 values that the library reads from them. The libraries would multiply in 16 bits, so they are asked for
float32, or given their scales widened.
"""

from types import SimpleNamespace

import torch
import transformers as tf
from torch.nn.functional import pad

from support import quantized_formulas as formulas


def block_float8(matrix, block=(128, 128), scale_dtype=torch.float32):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    scale_format = "float" if scale_dtype == torch.float32 else "ue8m0"
    config = tf.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=config)
    # transformers takes only whole blocks. Zeros that fill those at the edges change no scale.
    rows, columns = matrix.shape
    whole = pad(matrix, (0, -columns % block[1], 0, -rows % block[0]))
    written = Fp8Quantize(quantizer).convert({"layer.weight": whole})
    codes, scales = written["layer.weight"], written["layer.weight_scale_inv"].view(scale_dtype)
    values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes[:rows, :columns], "weight_scale_inv": scales}, values[:rows, :columns]


def block_float4(matrix):
    """The 4-bit experts of a checkpoint that is otherwise block fp8."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    blocks, exponents = formulas.mxfp4(matrix)
    codes, scales = blocks.flatten(1).view(torch.int8), exponents.view(torch.float8_e8m0fnu)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, values


def gpt_oss_experts(stacked):
    """The blocks, scales and values of a parameter of [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = formulas.mxfp4(stacked.transpose(1, 2).contiguous())
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def bitsandbytes_4bit(matrix, kind="nf4", double=False, block=64, storage=torch.uint8):
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(
        matrix, blocksize=block, compress_statistics=double, quant_type=kind, quant_storage=storage
    )
    saved = state.as_dict(packed=True)
    tensors = {"weight": codes} | {f"weight.{name}": tensor.clone() for name, tensor in saved.items()}
    state = functional.QuantState.from_dict(saved, "cpu")
    return tensors, bitsandbytes_4bit_values(codes, state)


def bitsandbytes_4bit_values(codes, state):
    from bitsandbytes import functional

    # As one row, because the library's kernel for CPUs assumes that no block crosses a row.
    shape, state.shape, state.dtype = state.shape, torch.Size([1, state.shape.numel()]), torch.float32
    return functional.dequantize_4bit(codes, state).reshape(shape)


def bitsandbytes_int8(matrix):
    from bitsandbytes import functional

    codes, scales, _ = functional.int8_vectorwise_quant(matrix.half())
    tensors = {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, functional.int8_vectorwise_dequant(codes, scales)


def compressed_scheme(preset, targets=("Linear",), **changes):
    """One of compressed-tensors' named schemes, with changes to how it quantizes weights."""
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, list(targets))
    if changes:
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump(exclude={"zp_dtype"}) | changes)
    return scheme


def compressed_scales(matrix, arguments):
    """What a calibration by the smallest and largest values gives a layer."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rows, columns = matrix.shape
    by_strategy = {"tensor": (rows, columns), "channel": (1, columns), "block": arguments.block_structure}
    height, width = by_strategy.get(arguments.strategy, (1, arguments.group_size))
    groups = pad(matrix, (0, -columns % width, 0, -rows % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high = groups.amin((1, 3)), groups.amax((1, 3))
    if arguments.strategy == "tensor":
        low, high = low[0], high[0]
    found = {}
    if arguments.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, arguments, found.get("weight_global_scale"))
    return found | {"weight_scale": scales.to(matrix.dtype), "weight_zero_point": zeros}


def compressed_format(scheme):
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.config import CompressionFormat

    return CompressionFormat(scheme.format or infer_module_format(torch.nn.Linear, scheme)).value


def compressor_of(scheme):
    from compressed_tensors.compressors import BaseCompressor

    return BaseCompressor.get_value_from_registry(compressed_format(scheme))


def compressed_values(tensors, scheme):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    scales = tensors["weight_scale"]
    if "fp4" not in compressed_format(scheme):
        return compressor_of(scheme).decompress(tensors | {"weight_scale": scales.float()}, scheme)["weight"]
    # These are the steps of `decompress`, which has no choice but bfloat16.
    packed, factor = tensors["weight_packed"], tensors.get("weight_global_scale")
    codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    scales = compressor_of(scheme)._decompress_scale(scales, torch.float32)
    return dequantize(codes, scales, args=scheme.weights, global_scale=factor, dtype=torch.float32)


def compressed(matrix, scheme):
    tensors = compressor_of(scheme).compress({"weight": matrix} | compressed_scales(matrix, scheme.weights), scheme)
    if scheme.input_activations and scheme.input_activations.dynamic is not True:
        name = "input_global_scale" if "weight_global_scale" in tensors else "input_scale"
        tensors[name] = torch.tensor([0.37])
    return tensors, compressed_values(tensors, scheme)


def compressed_declaration(*schemes):
    from compressed_tensors.quantization import QuantizationConfig

    groups = {
        f"group_{index}": scheme.model_copy(update={"format": compressed_format(scheme)})
        for index, scheme in enumerate(schemes)
    }
    formats = {scheme.format for scheme in groups.values()}
    config = QuantizationConfig(
        config_groups=groups,
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        ignore=["lm_head"],
        quantization_status="compressed",
    )
    return config.model_dump(mode="json")
