"""Files that the makers' own programs wrote, from end to end, give those programs' values."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import headrace
from support import quantized_makers as makers
from support.models import assert_agrees, tokens
from support.quantized_checkpoints import assert_same_values, streamed_linear, tiny_model, uneven_matrix
from support.quantized_layouts import LAYOUTS

RECORDED = Path(makers.__file__).with_name("recorded_layouts")
LAYERS = sorted(path.stem for path in (RECORDED / "layers").iterdir())
exhaustive = pytest.mark.exhaustive


def recorded_layer(layout):
    """Its tensors, their values, and the declaration."""
    path = RECORDED / "layers" / f"{layout}.safetensors"
    tensors = load_file(path)
    with safe_open(path, "pt") as file:
        return tensors, tensors.pop("values"), json.loads(file.metadata()["declaration"])


@pytest.mark.parametrize("layout", LAYERS)
def test_the_tests_own_writers_give_the_recorded_bytes(layout):
    expected, expected_values, _ = recorded_layer(layout)
    tensors, values = LAYOUTS[layout].quantize(load_file(RECORDED / "matrix.safetensors")["matrix"])
    assert tensors.keys() - {"input_scale"} == expected.keys()
    for name, tensor in expected.items():
        assert tensors[name].dtype == tensor.dtype
        assert torch.equal(tensors[name].double(), tensor.double()), name
    assert torch.equal(values, expected_values)


@pytest.mark.parametrize("layout", LAYERS)
def test_a_recorded_layer(layout, tmp_path):
    tensors, values, declaration = recorded_layer(layout)
    _, metadata = LAYOUTS[layout].mark(["0"])
    save_file({f"0.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors", metadata)
    if declaration:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": declaration}))
    assert_same_values(streamed_linear(nn.Linear(96, 32, bias=False), tmp_path).weight, values)


def assert_loads_with(folder, values, plain):
    """`values` has the quantized weights, and `plain` the others."""
    assert len(values) == 7 * plain.config.num_hidden_layers
    model = headrace.load(folder, budget="1MB", exact=True)
    assert not plain.load_state_dict(values, strict=False).unexpected_keys
    for name, expected in plain.state_dict().items():
        assert_same_values(model.get_parameter(name), expected)
    ids = tokens() % plain.config.vocab_size
    with torch.no_grad():
        assert_agrees(model(ids).logits, plain(ids).logits)
    return model


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-fp8-rows", "modelopt-nvfp4"])
def test_a_model_that_modelopt_exported(name):
    folder = RECORDED / "models" / name
    plain = tiny_model(width=32, hidden=32, layers=1, vocab_size=32)
    stored = load_file(folder / "model.safetensors")
    plain.load_state_dict({key: x for key, x in stored.items() if x.dtype == torch.bfloat16}, strict=False)
    assert_loads_with(folder, load_file(f"{folder}.safetensors"), plain)


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        pytest.param({"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, marks=exhaustive),
        {"load_in_8bit": True},
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_a_model_that_transformers_quantized_with_bitsandbytes(options, tmp_path):
    import bitsandbytes as bnb

    plain = tiny_model(hidden=160, attention_bias=True)
    plain.save_pretrained(tmp_path / "plain")
    config = tf.BitsAndBytesConfig(**options)
    theirs = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "quantized")
    values = {}
    for name, weight in theirs.named_parameters():
        if isinstance(weight, bnb.nn.Params4bit):
            values[name] = makers.bitsandbytes_4bit_values(weight.data, weight.quant_state)
        elif isinstance(weight, bnb.nn.Int8Params):
            values[name] = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    assert_loads_with(tmp_path / "quantized", values, plain)


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16_ASYM",
        "NVFP4",
        *(
            pytest.param(preset, marks=exhaustive)
            for preset in ("W4A16", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4")
        ),
    ],
)
def test_a_model_that_compressed_tensors_compressed(preset, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, scheme = tiny_model().bfloat16(), makers.compressed_scheme(preset)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        scales = makers.compressed_scales(layer.weight.data, scheme.weights)
        for name, parameter in layer.named_parameters():
            if name != "weight":
                parameter.data.copy_(scales.get(name, torch.tensor(1.0)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    scheme.format = compressor.quantization_config.format
    values = {f"{name}.weight": makers.compressed_values(layer.state_dict(), scheme) for name, layer in layers.items()}
    assert_loads_with(tmp_path, values, tiny_model())


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "NVFP4A16", "MXFP4A16"])
def test_the_widened_reference_is_what_compressed_tensors_decompresses_to_16_bits(preset):
    scheme = makers.compressed_scheme(preset)
    tensors, values = makers.compressed(uneven_matrix(16, 256), scheme)
    theirs = makers.compressor_of(scheme).decompress(tensors, scheme)["weight"]
    torch.testing.assert_close(theirs.float(), values, rtol=2**-7, atol=0)
