"""Each quantized layout gives the values that its makers' library reads, and computes as the dequantized model does."""

import pytest
import torch
from torch import nn

import headrace
from support.models import assert_agrees, tokens
from support.quantized_checkpoints import (
    assert_same_values,
    streamed_linear,
    tiny_model,
    uneven_matrix,
    write_gpt_oss,
    write_mixed_model,
    write_model,
    write_module,
)
from support.quantized_layouts import LAYOUTS, SAMPLE


def sampled(names, quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.exhaustive]) for name in names]


def written_linear(layout, outputs, inputs, folder):
    linear = nn.Linear(inputs, outputs)
    linear.weight.data = uneven_matrix(outputs, inputs).float()
    return write_module(nn.Sequential(linear), layout, folder)[0].requires_grad_(False)


def rows(count, width):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count))


def assert_computes_as(plain, folder):
    with torch.no_grad():
        for count in (1, 5, 70, 300):  # Each count has a kernel of its own.
            x = rows(count, plain.in_features)
            assert_agrees(streamed_linear(plain, folder, exact=True)(x), plain(x), 1e-5)
            assert_agrees(streamed_linear(plain, folder)(x), plain(x), 0.02)
    for count in (1, 70, 300):
        x, upstream = rows(count, plain.in_features).requires_grad_(), rows(count, plain.out_features)
        outputs = streamed_linear(plain, folder)(x), plain(x)
        assert_agrees(*outputs, 1e-5)
        assert_agrees(*(torch.autograd.grad(y, x, upstream)[0] for y in outputs), 1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_has_the_makers_values_and_their_products(layout, tmp_path):
    plain = written_linear(layout, 160, 384, tmp_path)
    weight = streamed_linear(plain, tmp_path).weight
    assert_same_values(weight, plain.weight)
    assert_same_values(weight[37:131, 45:301], plain.weight[37:131, 45:301])
    assert_computes_as(plain, tmp_path)


@pytest.mark.parametrize(
    ("layout", "outputs", "inputs"),
    [
        *((layout, 131, 203) for layout in ("fp8-block", "fp8-block-32x64", "fp8-block-e8m0", "ct-fp8-block")),
        # With no more rows than half of two blocks, the grid of scales alone would suggest smaller blocks.
        ("fp8-block", 192, 160),
        *((layout, 7, 45) for layout in ("comfy-header", "ct-int8-asymmetric", "ct-int4-rows", "bnb-int8")),
        *((layout, 13, 96) for layout in ("ct-int4-asymmetric", "ct-int2-asymmetric", "ct-int3", "ct-mxfp4")),
        *((layout, 13, 48) for layout in ("ct-int4-g16", "ct-nvfp4", "modelopt-nvfp4")),
        *((layout, 301, 96) for layout in ("bnb-nf4", "bnb-fp4-double")),
        ("bnb-nf4", 12, 50),
        ("bnb-nf4-double", 7, 45),
        *((layout, 24, 72) for layout in ("gptq", "gptq-act-order", "gptq-one-group", "gptq-int8")),
        ("gptq-g128", 40, 320),
        ("awq", 24, 96),
    ],
)
def test_sizes_that_fill_no_block(layout, outputs, inputs, tmp_path):
    plain = written_linear(layout, outputs, inputs, tmp_path)
    assert_same_values(streamed_linear(plain, tmp_path).weight, plain.weight)
    assert_computes_as(plain, tmp_path)


@pytest.mark.parametrize("layout", sampled(LAYOUTS, SAMPLE))
def test_a_matrix_larger_than_the_budget_stays_in_its_file(layout, tmp_path):
    plain = written_linear(layout, 2080, 1152, tmp_path)
    stored_bytes = (tmp_path / "model.safetensors").stat().st_size
    small = streamed_linear(plain, tmp_path, budget=stored_bytes // 2, io="direct")
    large = streamed_linear(plain, tmp_path, budget="64MB")
    assert headrace.stats(small).bytes_read < stored_bytes // 4
    with torch.no_grad():
        for x in (rows(1, 1152), rows(9, 1152)):
            assert_agrees(small(x), plain(x), 0.02)
            # Far less than what rounding the activations changes.
            assert_agrees(small(x), large(x), 1e-5)
    x = rows(3, 1152).requires_grad_()
    assert_agrees(*(torch.autograd.grad(layer(x).square().sum(), x)[0] for layer in (small, plain)), 1e-5)
    assert_same_values(small.weight, plain.weight)
    assert headrace.stats(small).bytes_written == 0
    assert headrace.stats(small).peak_bytes <= stored_bytes // 2
    assert headrace.stats(large).peak_bytes < 2 * stored_bytes


def assert_is_the_model(folder, plain):
    exact, rounding = (headrace.load(folder, budget="1MB", exact=exact) for exact in (True, False))
    assert type(exact) is type(plain)
    with torch.no_grad():
        expected = plain(tokens()).logits
        assert_agrees(exact(tokens()).logits, expected)
        # The median, because rounding may send a token to another expert.
        assert (rounding(tokens()).logits - expected).abs().median() < 0.05 * expected.abs().median()
    gradients = []
    for model in (rounding, plain):
        x = rows(6, plain.config.hidden_size)[None].requires_grad_()
        gradients += torch.autograd.grad(model.requires_grad_(False)(inputs_embeds=x).logits.square().mean(), x)
    assert_agrees(*gradients)
    state = exact.state_dict()
    assert state.keys() == plain.state_dict().keys()
    for name, values in plain.state_dict().items():
        assert_same_values(state[name], values)


@pytest.mark.parametrize("layout", sampled(LAYOUTS, SAMPLE))
def test_a_dense_model(layout, tmp_path):
    assert_is_the_model(tmp_path, write_model(tiny_model(attention_bias=True), layout, tmp_path))


@pytest.mark.parametrize("layout", sampled(LAYOUTS, ["fp8-block", "gptq"]))
@pytest.mark.parametrize("kind", sampled(["mixtral", "qwen3_moe"], ["qwen3_moe"]))
def test_a_mixture_of_experts(kind, layout, tmp_path):
    assert_is_the_model(tmp_path, write_model(tiny_model(kind, layers=1), layout, tmp_path))


def test_gpt_oss(tmp_path):
    assert_is_the_model(tmp_path, write_gpt_oss(tiny_model("gpt_oss", hidden=96), tmp_path))


@pytest.mark.parametrize("kind", sampled(["llama", "mixtral"], ["llama"]))
def test_layouts_and_plain_layers_in_one_checkpoint(kind, tmp_path):
    assert_is_the_model(tmp_path, write_mixed_model(tiny_model(kind), tmp_path))


def test_experts_in_4_bits_beside_block_fp8(tmp_path):
    plain = write_model(tiny_model("qwen3_moe"), "fp8-block-e8m0", tmp_path, exceptions={"experts": "fp8-block-fp4"})
    assert_is_the_model(tmp_path, plain)
