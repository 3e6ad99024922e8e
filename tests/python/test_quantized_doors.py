"""Every way of loading reads quantized checkpoints into ordinary layers, and leaves their weights in the files."""

import json
import os
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers as tf
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file
from torch import nn

import headrace
from headrace._native import engine
from headrace.checkpoints.quantized import decode
from headrace.checkpoints.reading import open_checkpoint
from headrace.compat.accelerate import dispatch_model, load_checkpoint_and_dispatch
from headrace.compat.accelerate.utils import load_checkpoint_in_model
from headrace.compat.diffusers import ConfigMixin, ModelMixin
from headrace.rearranging import StandIn, StandInSource
from support.flux import SMALL, flux_step, original_flux
from support.models import assert_agrees, run_tests, transformers_model
from support.quantized_checkpoints import tiny_model, uneven_matrix, write_model, write_module
from support.quantized_layouts import LAYOUTS, SAMPLE
from support.quantized_models import IDS, assert_same_logits, checkpoint, load

pytestmark = pytest.mark.filterwarnings("error:.*does not use")
X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))


class Net(ModelMixin, ConfigMixin):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(128, 256), nn.Linear(256, 64)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def empty(build=Net):
    with headrace.init_empty_weights():
        return build()


def written_net(layout, folder):
    plain = write_module(Net(), layout, folder)
    (folder / "model.safetensors").rename(folder / "diffusion_pytorch_model.safetensors")
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text("{}")
    return plain


def rests_packed_in_a_file(handle):
    record = handle._cell.record
    return record is not None and any(not part.format.is_plain for part in record)


@pytest.mark.parametrize("layout", SAMPLE)
def test_every_door_gives_the_values_of_the_checkpoint(layout, tmp_path):
    folder = tmp_path / "model"
    expected = written_net(layout, folder)(X)
    tensors = load_file(folder / "diffusion_pytorch_model.safetensors")
    torch.save({f"module.{name}": tensor for name, tensor in tensors.items()}, folder / "pickled.pt")
    options, halves = {"budget": "200KB", "exact": True}, {"first": "disk", "second": "cpu"}
    streamed = [headrace.load(folder, model_class=Net, **options), headrace.stream(empty(), folder, **options)]
    streamed.append(headrace.stream(empty(), folder / "pickled.pt", **options))
    placed = empty()
    load_checkpoint_in_model(placed, folder, halves, tmp_path / "offload")
    assert os.listdir(tmp_path / "offload") == ["index.json"]
    offloaded = [
        dispatch_model(placed, halves, offload_dir=tmp_path / "offload"),
        load_checkpoint_and_dispatch(empty(), folder, halves),
        Net.from_pretrained(folder, device_map=halves),
    ]
    in_memory = [load_checkpoint_and_dispatch(empty(), folder), Net.from_pretrained(folder)]
    for model in streamed + offloaded + in_memory:
        assert_agrees(model(X), expected)
    assert all(rests_packed_in_a_file(model.first.weight) for model in streamed)
    assert all(headrace.stats(model).bytes_read > 0 for model in offloaded)
    assert all(type(model.second.weight) is nn.Parameter for model in offloaded + in_memory)
    assert not any("quantization_config" in model.config for model in (streamed[0], in_memory[1]))
    assert headrace.load_state_dict(folder).keys() == tensors.keys()


@pytest.mark.parametrize("device_map", [None, {"first": "disk", "second": "cpu"}])
@pytest.mark.parametrize("door", ["diffusers", "accelerate"])
@pytest.mark.parametrize("layout", ["bnb-nf4-double", "gptq"])
def test_a_stand_ins_model_keeps_its_bytes_until_it_is_edited(layout, door, device_map, tmp_path):
    source, saved, name = tmp_path / "source", tmp_path / "saved", "diffusion_pytorch_model.safetensors"
    plain = written_net(layout, source)
    if door == "diffusers":
        model = Net.from_pretrained(source, device_map=device_map)
    else:
        model = load_checkpoint_and_dispatch(empty(), source, device_map)
    model.save_pretrained(saved)
    torch.testing.assert_close(load_file(saved / name), load_file(source / name), rtol=0, atol=0)
    assert Net.load_config(saved)["quantization_config"] == Net.load_config(source)["quantization_config"]
    for each in (model, plain):
        each.second.weight.data[3, 5] = 7
    model.save_pretrained(saved)
    assert "quantization_config" not in Net.load_config(saved)
    tensors = load_file(saved / name)
    assert {tensor.dtype.itemsize for tensor in tensors.values()} == {2}
    torch.testing.assert_close(tensors, plain.state_dict(), check_dtype=False, rtol=2**-7, atol=1e-7)


def test_a_model_in_memory_is_saved_after_its_checkpoint_was_overwritten(tmp_path):
    plain, model = written_net("awq", tmp_path), Net.from_pretrained(tmp_path)
    (tmp_path / "diffusion_pytorch_model.safetensors").write_bytes(b"")
    model.save_pretrained(tmp_path / "saved")
    assert_agrees(Net.from_pretrained(tmp_path / "saved")(X), plain(X), 0.01)


@pytest.mark.parametrize("layout", ["fp8-block", "bnb-nf4-double", "comfy-tensor"])
def test_a_state_dict_is_decoded_and_not_kept(layout, tmp_path):
    expected = write_module(Net(), layout, tmp_path)(X)
    state = load_file(tmp_path / "model.safetensors")
    model = headrace.stream(empty(), state, budget="200KB")
    for tensor in state.values():
        tensor.zero_()
    assert_agrees(model(X), expected)


@pytest.mark.parametrize("layout", ["fp8-block", "gptq"])
def test_hooks_that_leave_the_scales_alone_get_the_weights(layout, tmp_path):
    plain, model = write_module(Net(), layout, tmp_path), empty()

    def double(module, state, prefix, *_):
        if prefix + "weight" in state and state[prefix + "weight"].dtype == torch.float32:
            state[prefix + "weight"] = 2 * state[prefix + "weight"]

    model.second.register_load_state_dict_pre_hook(double)
    plain.second.weight.data *= 2
    assert_agrees(headrace.stream(model, tmp_path, exact=True)(X), plain(X))
    assert rests_packed_in_a_file(model.first.weight)


def test_a_model_may_take_the_scales_of_one_layer_and_leave_those_of_another(tmp_path):
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(256, 64)
            self.register_buffer("weight_scale", torch.zeros(64, 1))

        def forward(self, x):
            return x @ (self.weight * self.weight_scale).T + self.bias

    plain, model = write_module(Net(), "ct-fp8-rows", tmp_path), empty()
    model.second = Scaled()
    assert_agrees(headrace.stream(model, tmp_path, exact=True)(X), plain(X))


def test_the_configuration_loses_its_declarations_at_any_depth(tmp_path):
    plain = checkpoint("llama awq", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["part"] = {"quantization_config": config["quantization_config"], "limit": float("inf")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path)
    assert (type(model), type(model.model.layers[0].mlp.up_proj)) == (tf.LlamaForCausalLM, nn.Linear)
    assert "quantiz" not in json.dumps(model.config.to_dict() | {"_name_or_path": ""})
    assert model.config.part == {"limit": float("inf")}
    assert_same_logits(model, plain)


@pytest.mark.parametrize("name", ["config.json", "quantize_config.json"])
def test_a_declaration_that_is_not_json_is_not_passed_over(name, tmp_path):
    write_module(Net(), "gptq-v2", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    own = {"checkpoint_format": config["quantization_config"].pop("checkpoint_format")}
    for each, contents in {"config.json": config, "quantize_config.json": own}.items():
        (tmp_path / each).write_text(json.dumps(contents)[:-1] + (",}" if each == name else "}"))
    with pytest.raises(headrace.CheckpointError, match=f"But {name} is not a valid JSON object"):
        headrace.stream(empty(), tmp_path)


def test_a_model_that_was_built_with_the_declaration_loses_it_when_it_is_streamed(tmp_path):
    plain, config = checkpoint("llama awq", tmp_path / "llama"), tf.AutoConfig.from_pretrained(tmp_path / "llama")
    model = headrace.stream(empty(lambda: tf.LlamaForCausalLM(config)).eval(), tmp_path / "llama", exact=True)
    assert not hasattr(model.config, "quantization_config")
    assert_same_logits(model, plain)
    written_net("awq", tmp_path / "net")
    net = empty(lambda: Net.from_config(Net.load_config(tmp_path / "net")))
    assert "quantization_config" in net.config
    assert "quantization_config" not in headrace.stream(net, tmp_path / "net").config


@pytest.mark.parametrize("layout", ["gptq", "bnb-nf4"])
def test_gpt2s_layers_were_quantized_as_linear_ones(layout, tmp_path):
    plain, tensors = transformers_model("gpt2")[0], {}
    plain.save_pretrained(tmp_path)
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if ".c_" in name and name.endswith("weight"):
            parts, values = LAYOUTS[layout].quantize(tensor.T.contiguous())
            tensors |= {name.removesuffix("weight") + part: x.contiguous() for part, x in parts.items()}
            plain.get_parameter(name).data.copy_(values.T)
        else:
            tensors[name] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    plain.config.quantization_config = LAYOUTS[layout].declare()
    plain.config.save_pretrained(tmp_path)
    del plain.config.quantization_config
    model = load(tmp_path)
    assert_same_logits(model, plain)
    assert rests_packed_in_a_file(model.transformer.h[0].attn.c_proj.weight)
    offloaded = empty(lambda: tf.GPT2LMHeadModel(plain.config)).eval()
    offloaded.tie_weights()
    load_checkpoint_and_dispatch(offloaded, tmp_path, {"": "disk"})
    assert_agrees(offloaded(IDS).logits, plain(IDS).logits)  # With gradients, no activations are rounded.


MIXTURES = ["mixtral gptq-act-order", "mixtral ct-int4-asymmetric", "mixtral bnb-nf4-double", "qwen3_moe awq"]
MIXTURES += ["qwen3_moe ct-nvfp4", "qwen3_moe fp8-block", "deepseek_v3 fp8-block", "gpt_oss mxfp4"]
MIXTURES += ["gpt_oss modelopt-nvfp4"]


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_stay_in_the_file(name, tmp_path):
    plain, model = checkpoint(name, tmp_path), load(tmp_path)
    assert_same_logits(model, plain)
    stacks = [x for name, x in model.named_parameters() if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    assert set(map(rests_packed_in_a_file, stacks)) == {True}
    assert headrace.stats(model).bytes_written == 0


@pytest.mark.parametrize(
    "name", ["mixtral gptq", "qwen3_moe awq", "qwen3_moe ct-nvfp4", "deepseek_v3 fp8-block", "gpt_oss mxfp4"]
)
def test_only_the_chosen_experts_are_read(name, tmp_path):
    plain, model = checkpoint(name, tmp_path), load(tmp_path, budget="150KB", io="direct")
    experts, x = model.model.layers[1].mlp.experts, torch.randn(1, 128)
    stored = sum(plane.bytes for each in experts.parameters() for part in each._cell.record for plane in part.planes)
    route, before = (torch.tensor([[2]]), torch.ones(1, 1)), headrace.stats(model).bytes_read
    plain.config.num_experts_per_tok = model.config.num_experts_per_tok = 1
    with torch.no_grad():
        assert_agrees(experts(x, *route), plain.model.layers[1].mlp.experts(x, *route))
    assert 0 < headrace.stats(model).bytes_read - before < 0.6 * stored


@pytest.mark.parametrize(
    ("exceptions", "stays"),
    [({"experts.1.": "fp8-block-fp4", "experts.2.w1": None}, True), ({"experts.1.": "gptq"}, False)],
)
def test_experts_in_several_layouts(exceptions, stays, tmp_path):
    layout, declared = ("fp8-block", "fp8-block") if stays else (None, "gptq")
    plain = write_model(
        tiny_model("mixtral"), layout, tmp_path, exceptions=exceptions, declaration=LAYOUTS[declared].declare()
    )
    model = load(tmp_path)
    assert_same_logits(model, plain)
    assert rests_packed_in_a_file(model.model.layers[0].mlp.experts.gate_up_proj) == stays


# Each makes a tensor of two matrices of [256, 128]. Beside it are the layouts in which that can stay in the file.
MOVES = {
    "stacked": (lambda a, b: torch.stack([a, b]), "rows blocks transposed"),
    "joined": (lambda a, b: torch.cat([b, a]), "rows blocks transposed"),
    "stacked and transposed": (lambda a, b: torch.stack([a, b]).mT.contiguous(), "rows blocks transposed"),
    "transposed": (lambda a, b: a.T, "rows blocks transposed"),
    "halves exchanged": (lambda a, b: torch.cat([a[128:], b[:128]]), "rows blocks"),
    "cut inside a block": (lambda a, b: a[32:96], "rows"),
    "as a stack": (lambda a, b: a.view(2, 128, 128), "rows blocks"),
    "columns": (lambda a, b: a[:, 64:], ""),
    "longer rows": (lambda a, b: a.reshape(128, 256), ""),
    "joined along columns": (lambda a, b: torch.cat([a, b], 1), ""),
    "rows in turns": (lambda a, b: torch.stack([a, b], 1).flatten(0, 1), ""),
}


@pytest.mark.parametrize(
    ("kind", "layout"), [("rows", "ct-nvfp4"), ("blocks", "fp8-block"), ("transposed", "gptq-act-order")]
)
def test_rearranged_weights_have_the_right_values_wherever_they_rest(kind, layout, tmp_path):
    pair = write_module(nn.Sequential(nn.Linear(128, 256, False), nn.Linear(128, 256, False)), layout, tmp_path)
    origins = decode(open_checkpoint(tmp_path), "pair").stored.tensors
    stand_ins = [StandIn.of(StandInSource(origins[f"{i}.weight"], torch.float32), torch.float32) for i in range(2)]
    for name, (move, staying) in MOVES.items():
        origin, expected = move(*stand_ins).origin(), move(pair[0].weight, pair[1].weight)
        assert_agrees(origin.read(), expected, 1e-6)
        assert isinstance(origin.as_stored(), engine.StoredWeight) == (kind in staying.split()), name


@pytest.mark.parametrize(("layout", "prefix"), [("comfy-marker", "model.diffusion_model."), ("comfy-header", "")])
def test_a_file_of_comfyui_under_its_original_names(layout, prefix, tmp_path):
    stored, values, layers = {}, {}, []
    for name, each in original_flux(256, 0).items():
        if name.startswith("double_blocks") and name.endswith(".weight"):
            parts, values[name] = LAYOUTS[layout].quantize(uneven_matrix(*each.values().shape))
            stored |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
            layers.append(name.removesuffix(".weight"))
        else:
            stored[name] = values[name] = torch.from_numpy(each.values())
    markers, metadata = LAYOUTS[layout].mark(layers)
    save_file({prefix + name: x for name, x in (stored | markers).items()}, tmp_path / "flux.safetensors", metadata)
    plain, model = (empty(lambda: diffusers.FluxTransformer2DModel(**SMALL)).eval() for _ in range(2))
    plain.load_state_dict(convert_flux_transformer_checkpoint_to_diffusers(values), assign=True)
    headrace.stream(model, tmp_path / "flux.safetensors", budget="4MB", exact=True)
    assert_agrees(flux_step(model), flux_step(plain))
    assert rests_packed_in_a_file(model.transformer_blocks[0].attn.to_k.weight)
    model.save_pretrained(tmp_path / "saved")
    assert_agrees(flux_step(headrace.load(tmp_path / "saved", exact=True)), flux_step(plain))


def test_streaming_a_model_again_keeps_its_weights_packed(tmp_path):
    plain = checkpoint("mixtral gptq", tmp_path)
    model = headrace.stream(load(tmp_path), budget="200KB", exact=True)
    assert_same_logits(model, plain)
    assert headrace.stats(model).bytes_written == 0


@pytest.mark.parametrize("name", ["llama ct-int4-asymmetric", "mixtral gptq"])
def test_compiled_regions(name, tmp_path):
    plain = checkpoint(name, tmp_path)
    assert_same_logits(headrace.compile_regions(load(tmp_path), backend="aot_eager", fullgraph=True), plain)


CHILD = """
import sys, torch, headrace

def answer(models, ids):
    with torch.no_grad():
        torch.save([(model(ids).logits, headrace.stats(model).bytes_written) for model in models], "answer.pt")
    models[0].save_pretrained("saved")

if __name__ == "__main__":
    models = [headrace.load(path, budget="300KB", exact=True) for path in sys.argv[1:]]
    child = torch.multiprocessing.get_context("spawn").Process(target=answer, args=(models, torch.load("ids.pt")))
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


def test_a_spawned_process_streams_from_the_same_files_and_saves_their_bytes(tmp_path):
    names = ["mixtral gptq-act-order", "qwen3_moe ct-nvfp4"]
    references = [checkpoint(name, tmp_path / name) for name in names]
    torch.save(IDS, tmp_path / "ids.pt")
    (tmp_path / "main.py").write_text(CHILD)
    done = subprocess.run([sys.executable, "main.py", *names], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for (logits, written), plain in zip(torch.load(tmp_path / "answer.pt"), references, strict=True):
        assert_agrees(logits, plain(IDS).logits, 2e-4)
        assert written == 0
    saved, source = (load_file(tmp_path / folder / "model.safetensors") for folder in ("saved", names[0]))
    torch.testing.assert_close(saved, source, rtol=0, atol=0)


def test_on_an_accelerator():
    assert "skipped" not in run_tests("on_device_quantized.py", env=os.environ | {"HEADRACE_TEST_DEVICE": "toy"})
