"""Layouts that are not read are refused by name at every entry point, and what only resembles one is not."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import headrace
from headrace._native import engine
from headrace.compat.accelerate import load_checkpoint_and_dispatch
from headrace.compat.accelerate.utils import load_checkpoint_in_model
from headrace.compat.diffusers import ConfigMixin, ModelMixin
from support.models import assert_agrees, run_program, transformers_model

FP8 = torch.float8_e4m3fn
X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


class Net(ModelMixin, ConfigMixin):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 32, bias=False)

    def forward(self, x):
        return self.fc(x)


def codes(dtype, *shape):
    return torch.randint(1, 8, shape or (32, 64), generator=torch.Generator().manual_seed(1)).to(dtype)


def scales(*shape):
    return torch.full(shape, 0.01)


def write(folder, tensors, metadata=None, **files):
    tensors = {f"fc.{name}": tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors", metadata)
    for name, contents in ({"config": {}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return tensors


# From a layout's name to what the error calls it, and one layer's tensors.
LAYOUTS = {
    "block fp8 cast to bf16": ("fp8", {"weight": codes(torch.bfloat16), "weight_scale_inv": scales(1, 1)}),
    "fp8 with a bare scale": ("fp8", {"weight": codes(FP8), "scale": scales(1, 1)}),
    "fp8 with a scale of a tool's own name": ("fp8", {"weight": codes(FP8), "weights_scaling_factor": scales()}),
    "ComfyUI with a broken marker": ("ComfyUI", {"weight": codes(torch.uint8), "comfy_quant": codes(torch.uint8, 9)}),
    "int8 with misshapen scales": ("int8", {"weight": codes(torch.int8), "weight_scale": scales(5, 3)}),
    "NF4 with no state": ("bitsandbytes", {"weight": codes(torch.uint8, 1024, 1), "weight.absmax": scales(32)}),
    "NF4 labelled bf16": ("bitsandbytes", {"weight": codes(torch.bfloat16, 512, 1), "weight.absmax": scales(32)}),
    "GPTQ": ("gptq", {"qweight": codes(torch.int32, 8, 32), "scales": scales(1, 32), "g_idx": codes(torch.int32, 64)}),
    "no shape": ("compressed-tensors", {"weight_packed": codes(torch.int32, 32, 8), "weight_scale": scales(32, 1)}),
    "MLX": ("mlx", {"weight": codes(torch.uint32, 32, 8), "scales": scales(32, 1), "biases": scales(32, 1)}),
    "quanto": ("quanto", {"weight._data": codes(torch.int8), "weight._scale": scales(32, 1)}),
    "torchao": ("torchao", {"_weight_qdata": codes(FP8), "_weight_scale": scales(32, 1)}),
}


@pytest.mark.parametrize(
    ("layer", "factor"),
    [
        ({"weight": codes(FP8), "weight_scale_inv": scales(1, 1)}, 0.01),
        ({"weight": codes(torch.float8_e5m2), "scale_weight": scales()}, 0.01),
        ({"weight": codes(torch.int8), "weight_scale": scales(32, 1)}, 0.01),
        ({"weight": codes(torch.int8), "SCB": scales(32)}, 0.01 / 127),
    ],
)
def test_the_tensors_alone_are_enough_to_read_some_layouts(tmp_path, layer, factor):
    tensors = write(tmp_path, layer)
    for model in (
        headrace.load(tmp_path, model_class=Net),
        headrace.stream(Net(), tensors),
        Net.from_pretrained(tmp_path),
    ):
        assert_agrees(model(X), X @ (codes(torch.float32) * factor).T)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tensors_alone_give_a_layout_away_at_every_entry_point(tmp_path, layout):
    method, layer = LAYOUTS[layout]
    tensors, model = write(tmp_path, layer), Net()
    torch.save(tensors, tmp_path / "pickled.pt")
    before = model.fc.weight.clone()
    for attempt in (
        lambda: headrace.load(tmp_path, model_class=Net),
        lambda: headrace.stream(model, tmp_path),
        lambda: headrace.stream(model, tmp_path, allow_missing=True),
        lambda: headrace.stream(model, tmp_path / "pickled.pt"),
        lambda: headrace.stream(model, tensors),
        lambda: load_checkpoint_in_model(model, tmp_path),
        lambda: load_checkpoint_and_dispatch(model, tmp_path, device_map={"": "disk"}),
        lambda: Net.from_pretrained(tmp_path),
    ):
        with pytest.raises(headrace.CheckpointError, match=f"is quantized as '[^']*{method}"):
            attempt()
    assert torch.equal(model.fc.weight, before)
    for words in (["convert", tmp_path, tmp_path / "out"], ["plan", tmp_path]):
        result = run_program(*words, "--storage-dtype", "bf16")
        assert result.returncode == 1
        assert "is quantized" in result.stderr
    assert not (tmp_path / "out").exists()
    raw = headrace.load_state_dict(tmp_path)
    assert {name: each.double().tolist() for name, each in raw.items()} == {
        name: each.double().tolist() for name, each in tensors.items()
    }


SETTINGS = {"quant_method": "unheard-of", "bits": 8}
DECLARATIONS = {
    "'quantization_config' in config.json": {"config": {"quantization_config": SETTINGS}},
    "'a.text_config.quantization_config'": {"config": {"a": {"text_config": {"quantization_config": SETTINGS}}}},
    "'compression_config'": {"config": {"limit": [0, float("inf")], "compression_config": SETTINGS}},
    "'quantization' in": {"config": {"quantization": {"group_size": 64, "bits": 4}}},
    "quantize_config.json": {"quantize_config": {"bits": 4}},
    "quantization_config.json": {"quantization_config": SETTINGS},
    "hf_quant_config.json": {"hf_quant_config": {"quantization": {"quant_algo": "FP8"}}},
    "'_quantization_metadata'": {"metadata": {"_quantization_metadata": '{"layers": {"fc": {}}}'}},
}


@pytest.mark.parametrize("place", DECLARATIONS)
def test_a_declaration_counts_wherever_it_is_unless_the_weights_are_wide(tmp_path, place):
    write(tmp_path, {"weight": codes(FP8), "factor": scales(1)}, **DECLARATIONS[place])
    for attempt in (lambda: headrace.load(tmp_path, model_class=Net), lambda: headrace.stream(Net(), tmp_path)):
        with pytest.raises(headrace.CheckpointError, match=f"is quantized.*{place}"):
            attempt()
    assert place in run_program("convert", tmp_path, tmp_path / "out", "--storage-dtype", "bf16").stderr

    write(tmp_path, {"weight": codes(torch.bfloat16)}, **DECLARATIONS[place])
    assert_agrees(headrace.stream(Net(), tmp_path)(X), X @ codes(torch.float32).T)
    assert run_program("convert", tmp_path, tmp_path / "out", "--storage-dtype", "fp8").returncode == 0
    if "quantization_config'" not in place:  # The model's own library would act on that one.
        assert_agrees(headrace.load(tmp_path, model_class=Net)(X), X @ codes(torch.float32).T)


def test_the_json_files_alone_are_enough_unless_an_index_shows_them_stale(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": None}))
    engine.check_quantization(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "checkpoint_format": "marlin"}), "utf-16")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"fc.qweight": "a.safetensors", "fc.qzeros": "a.safetensors"}}))
    with pytest.raises(headrace.CheckpointError, match="owner/name is quantized as 'gptq'"):
        engine.check_quantization(tmp_path, "owner/name")
    index.write_text(json.dumps({"weight_map": {"fc.weight": "a.safetensors"}}))
    engine.check_quantization(tmp_path)


def test_integers_are_no_values_for_a_floating_point_matrix():
    with pytest.raises(headrace.CheckpointError, match=r"quantized as 'int8'.*'fc.weight' holds codes"):
        headrace.stream(Net(), {"fc.weight": codes(torch.int8)})


@pytest.mark.filterwarnings("ignore:.*(quantize_per_tensor|TypedStorage)")
def test_pytorchs_own_quantized_tensors_are_refused(tmp_path):
    state = {"fc.weight": torch.quantize_per_tensor(codes(torch.float32), 0.1, 0, torch.qint8)}
    torch.save(state, tmp_path / "model.pt")
    for checkpoint in (state, tmp_path / "model.pt"):
        with pytest.raises(headrace.CheckpointError, match="quantized"):
            headrace.stream(Net(), checkpoint)


def test_scales_are_noticed_on_experts_that_loading_stacks(tmp_path):
    transformers_model("mixtral")[0].save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= {name: tensors[name].to(FP8), name + "s_scaling_factor": scales()}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(headrace.CheckpointError, match=r"quantized as 'fp8'.*experts\.0\.w1\.weights_scaling"):
        headrace.load(tmp_path)


def test_codes_in_a_part_that_the_model_leaves_out_do_no_harm(tmp_path):
    plain, inputs = transformers_model("llama")
    plain.save_pretrained(tmp_path)
    head = {"lm_head.weight": codes(FP8, 300, 64), "lm_head.weight_scale": scales()}
    save_file(plain.state_dict() | head, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="does not use"):
        model = headrace.load(tmp_path, model_class=transformers.LlamaModel)
    assert_agrees(model(**inputs).last_hidden_state, plain.model(**inputs).last_hidden_state)


@pytest.mark.filterwarnings("ignore:.*does not use")
@pytest.mark.parametrize(
    "layer",
    [
        {"weight": codes(FP8)},
        {"weight": codes(FP8), "input_scale": scales()},
        {"weight": codes(FP8), "scale": scales(32).to(FP8)},
        {"weight": codes(torch.float32), "scale": scales(32), "weight_scale": scales(32)},
    ],
)
def test_what_only_resembles_a_quantized_layer_loads_and_converts(tmp_path, layer):
    write(tmp_path, layer, config={"quantization_config": None, "codec": {"quantization_config": {"codebooks": 8}}})
    assert_agrees(headrace.load(tmp_path, model_class=Net)(X), X @ codes(torch.float32).T)
    assert run_program("convert", tmp_path, tmp_path / "out", "--storage-dtype", "bf16").returncode == 0
    assert torch.equal(headrace.load_state_dict(tmp_path / "out")["fc.weight"], codes(torch.bfloat16))


class ScaledLinear(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(32, 64, dtype=dtype), requires_grad=False)
        self.register_buffer("weight_scale", torch.zeros(32, 1))

    def forward(self, x):
        return x @ (self.weight.float() * self.weight_scale).T


@pytest.mark.parametrize(("stored", "own"), [(FP8, FP8), (FP8, torch.float32), (torch.int8, torch.int8)])
def test_a_model_that_applies_the_scales_itself_gets_them(tmp_path, stored, own):
    write(tmp_path, {"weight": codes(stored), "weight_scale": scales(32, 1)}, config={"quantization_config": SETTINGS})
    model = headrace.stream(nn.ModuleDict({"fc": ScaledLinear(own)}), tmp_path)
    assert_agrees(model.fc(X), X @ (codes(torch.float32) * 0.01).T)


def test_a_hook_that_applies_the_scales_gets_them(tmp_path):
    def dequantize(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"].float() * state.pop(prefix + "weight_scale")

    write(tmp_path, {"weight": codes(torch.int8), "weight_scale": scales(32, 1)})
    model = Net()
    model.fc.register_load_state_dict_pre_hook(dequantize)
    assert_agrees(headrace.stream(model, tmp_path)(X), X @ (codes(torch.float32) * 0.01).T)


def test_resharding_copies_codes_and_scales_as_they_are_and_plan_warns(tmp_path):
    tensors = write(tmp_path, LAYOUTS["GPTQ"][1])
    assert run_program("convert", tmp_path, tmp_path / "out", "--max-shard-size", "1KB").returncode == 0
    torch.testing.assert_close(headrace.load_state_dict(tmp_path / "out"), tensors, rtol=0, atol=0)
    result = run_program("plan", tmp_path, "--json")
    assert "is quantized as 'gptq'" in result.stderr
    assert json.loads(result.stdout)["total_bytes"] == 1408
