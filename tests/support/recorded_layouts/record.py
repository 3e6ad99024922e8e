"""Has GPTQModel, AutoAWQ, comfy-kitchen and ModelOpt write the files of this folder.

Run it with those four importable, and tests/ on PYTHONPATH. They need no GPU. versions.json says which wrote the files.

`matrix.safetensors` has the matrix that was quantized. Each file of `layers` has one layer's tensors, the `values` that
the library read from them, and in its metadata the `declaration` that the library gives config.json. Each folder of
`models` is a whole checkpoint, with the values of its quantized weights in a file beside it.
"""

import json
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support import quantized_formulas as formulas
from support.quantized_checkpoints import tiny_model, uneven_matrix
from support.quantized_layouts import LAYOUTS, with_positive_rows

HERE = Path(__file__).parent
MATRIX = uneven_matrix(32, 96)


def linear_of(values):
    linear = torch.nn.Linear(values.shape[1], values.shape[0], bias=False)
    linear.weight.data = values.clone()
    return linear


def gptq(name):
    """The scales and zeros are ours, so that the bytes can be compared. GPTQModel packs and dequantizes."""
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as conversions

    declared = LAYOUTS[name].declare()
    options = {key: declared[key] for key in ("bits", "group_size", "sym", "desc_act")}
    config = QuantizeConfig(format=declared["checkpoint_format"], offload_to_disk=False, **options)
    matrix = with_positive_rows(MATRIX) if name.endswith(("zeros-of-0", "v2")) else MATRIX
    groups = formulas.groups_of(matrix.shape[1], config.group_size, config.desc_act)
    _, scales, zeros, values = formulas.integer_groups(matrix, config.bits, groups, config.sym, torch.float16)
    layer = TorchLinear(in_features=matrix.shape[1], out_features=matrix.shape[0], **options)
    layer.pack_original(linear_of(values), scales.float(), zeros, groups.to(torch.int32))
    is_first_version = declared["checkpoint_format"] == "gptq"
    if is_first_version:
        conversions.convert_gptq_v2_to_v1_format_module(layer, config)
    tensors = {part: getattr(layer, part).clone() for part in ("qweight", "qzeros", "scales", "g_idx")}
    if is_first_version:
        conversions.convert_gptq_v1_to_v2_format_module(layer, config.bits, torch.int32)
    layer.scales = layer.scales.float()
    return tensors, layer.dequantize_weight().T, config.to_dict() | {"meta": {}}


def awq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    _, scales, zeros, values = formulas.integer_groups(MATRIX, 4, formulas.groups_of(96, 32), False, torch.float16)
    layer = WQLinear_GEMM.from_linear(linear_of(values), 4, 32, scales=scales.T.float(), zeros=zeros.T)
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T
    return layer.state_dict(), values, AwqConfig(q_group_size=32).to_transformers_dict()


def comfy(dtype):
    import comfy_kitchen

    scale = MATRIX.float().abs().max() / torch.finfo(dtype).max
    codes = comfy_kitchen.quantize_per_tensor_fp8(MATRIX.float(), scale, dtype)
    return (
        {"weight": codes, "weight_scale": scale},
        comfy_kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32),
        None,
    )


def modelopt_values(tensors, prefix):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes, scale = tensors[f"{prefix}weight"], tensors[f"{prefix}weight_scale"]
    if codes.dtype == torch.uint8:
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return packed.dequantize(scale=scale, double_scale=tensors[f"{prefix}weight_scale_2"], block_sizes={-1: 16})
    return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1), block_sizes=None)


def modelopt_nvfp4():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, factor = NVFP4QTensor.quantize(MATRIX.float(), 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": factor}
    return tensors, modelopt_values(tensors, ""), LAYOUTS["modelopt-nvfp4"].declare()


def write_modelopt_model(name, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    folder = HERE / "models" / name
    model = tiny_model(width=32, hidden=32, layers=1, vocab_size=32).bfloat16()
    model.config.architectures = [type(model).__name__]
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    layers = [name.removesuffix("weight_scale") for name in tensors if name.endswith(".weight_scale")]
    save_file({f"{layer}weight": modelopt_values(tensors, layer) for layer in layers}, f"{folder}.safetensors")


def main():
    for folder in (HERE / "layers", HERE / "models"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    # The matrix is too narrow for groups of 128, and GPTQModel packs its scales in float16.
    layers = {name: gptq(name) for name in LAYOUTS if re.fullmatch(r"gptq(?!.*(g128|bf16)).*", name)}
    layers |= {"awq": awq(), "modelopt-nvfp4": modelopt_nvfp4()}
    layers |= {"comfy-header": comfy(torch.float8_e4m3fn), "comfy-header-e5m2": comfy(torch.float8_e5m2)}
    for name, (tensors, values, declaration) in layers.items():
        tensors = {part: tensor.contiguous() for part, tensor in (tensors | {"values": values}).items()}
        save_file(tensors, HERE / "layers" / f"{name}.safetensors", {"declaration": json.dumps(declaration)})
    save_file({"matrix": MATRIX}, HERE / "matrix.safetensors")
    write_modelopt_model("modelopt-fp8", "FP8_DEFAULT_CFG")
    write_modelopt_model("modelopt-fp8-rows", "FP8_PER_CHANNEL_PER_TOKEN_CFG")
    write_modelopt_model("modelopt-nvfp4", "NVFP4_DEFAULT_CFG")

    import gptqmodel

    versions = {
        name: version(name) for name in ("autoawq", "comfy-kitchen", "nvidia-modelopt", "torch", "transformers")
    }
    (HERE / "versions.json").write_text(json.dumps(versions | {"gptqmodel": gptqmodel.__version__}, indent=2) + "\n")


if __name__ == "__main__":
    main()
