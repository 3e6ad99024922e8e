"""`save`, and `storage_dtype` wherever it is taken."""

import copy
import gc
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import headrace
from support.models import assert_agrees, mlp, run_program, run_python, streamed_twin, transformers_model

X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(path).items()}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "t5", "bert", "resnet"])
def test_the_files_hold_what_transformers_would_write(kind, streamed, tmp_path):
    plain, inputs = transformers_model(kind)
    plain.bfloat16().save_pretrained(tmp_path / "theirs")
    model = headrace.load(tmp_path / "theirs", budget="70KB") if streamed else plain
    headrace.save(model, tmp_path / "ours", max_shard_size="60KB")
    ours, theirs = stored(tmp_path / "ours"), stored(tmp_path / "theirs")
    # Buffers are held in the compute dtype.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=kind != "resnet")
    assert json.loads((tmp_path / "ours/config.json").read_text())["dtype"] == "bfloat16"
    logits = [
        type(plain).from_pretrained(tmp_path / side, dtype=torch.float32)(**inputs).logits
        for side in ("ours", "theirs")
    ]
    assert torch.equal(*logits)


def test_a_plain_module_with_a_buffer_and_a_tie(tmp_path):
    def build():
        model = mlp().append(nn.BatchNorm1d(128))
        model[2][0].weight = model[0][0].weight
        model[4].running_mean += X[0]
        return model.eval()

    plain, model = streamed_twin(build, tmp_path, budget="70KB")
    headrace.save(model, tmp_path / "out")
    expected = {name: tensor for name, tensor in plain.state_dict().items() if name != "2.0.weight"}
    torch.testing.assert_close(stored(tmp_path / "out"), expected, rtol=0, atol=0)
    torch.testing.assert_close(headrace.load_state_dict(tmp_path / "out"), dict(plain.state_dict()), rtol=0, atol=0)


def test_options_that_only_the_library_knows_go_to_its_own_method(tmp_path, monkeypatch):
    plain, _ = transformers_model("llama")
    headrace.save(plain, tmp_path)
    model, calls = headrace.load(tmp_path, budget="70KB"), []
    monkeypatch.setattr(type(plain), "save_pretrained", lambda *_, **options: calls.append(options))
    model.save_pretrained(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs", save_original_format=False)
    assert [options["save_original_format"] for options in calls] == [False]
    assert (tmp_path / "ours/model.safetensors").exists()


def test_torch_save_over_the_pickle_that_a_model_streams_from(tmp_path):
    torch.save((plain := mlp()).state_dict(), tmp_path / "blob")
    (path := tmp_path / "pytorch_model.bin").symlink_to("blob")
    model = headrace.stream(mlp(), path, budget="70KB")
    torch.save(model.state_dict() | {"more": torch.ones(3)}, path)
    assert path.is_symlink()
    torch.testing.assert_close(dict(torch.load(path)), dict(plain.state_dict()) | {"more": torch.ones(3)})
    assert torch.equal(model[0][0].weight.clone(), plain[0][0].weight)


def test_a_pickle_whose_folder_takes_no_new_file_is_written_once_its_model_is_gone(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(path)

    torch.save((plain := mlp()).state_dict(), path := tmp_path / "pytorch_model.bin")
    model = headrace.stream(mlp(), path, budget="70KB")
    monkeypatch.setattr(type(path), "unlink", refuse)  # A folder's mode would not bind root.
    with pytest.raises(headrace.CheckpointError, match="would lose the weights"):
        torch.save(model.state_dict(), path)
    assert torch.equal(model[0][0].weight.clone(), plain[0][0].weight)
    del model
    gc.collect()
    torch.save([7], path)
    assert torch.load(path) == [7]


def test_saving_over_the_folder_that_a_model_streams_from(tmp_path):
    plain, inputs = transformers_model("llama")
    headrace.save(plain, tmp_path, max_shard_size="100KB")
    model = headrace.load(tmp_path, budget="70KB")
    for each in (plain, model):
        each.model.norm.weight.data.mul_(2)
        each.config.eos_token_id = 7
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    again = type(plain).from_pretrained(tmp_path)
    assert again.config.eos_token_id == 7
    for each in (model, again):
        assert_agrees(each(**inputs).logits, plain(**inputs).logits)
    assert not list(tmp_path.glob(".*"))


def test_weights_meet_their_own_configuration_after_a_kill_between_the_two(tmp_path):
    headrace.save(transformers_model("llama", 1)[0], tmp_path)
    old_config = (tmp_path / "config.json").read_text()
    plain, inputs = transformers_model("llama", 3)
    headrace.save(plain, tmp_path)
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        tag = file.metadata()["headrace.companions.v1"]
    (tmp_path / "config.json").rename(tmp_path / f".headrace-saving-with-{tag}-config.json")
    (tmp_path / "config.json").write_text(old_config)
    assert_agrees(headrace.load(tmp_path)(**inputs).logits, plain(**inputs).logits)


def test_saving_and_loading_take_bounded_memory(tmp_path):
    size = 320 << 20
    headrace.save_state_dict({"weight": torch.zeros(size // 4096 // 4, 4096)}, tmp_path)
    code = """
import re, sys, torch, headrace
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
headrace.save(headrace.stream(torch.nn.Linear(2, 2)), sys.argv[1] + "/out")
start = peak()
model = headrace.stream(torch.nn.Linear(4096, 20480, bias=False, device="meta"), sys.argv[1], budget="8MB")
headrace.save(model, sys.argv[1] + "/out")
saved = peak()
headrace.load_state_dict(sys.argv[1], dtype="bf16")
print(saved - start, peak() - start)
"""
    saving, loading = map(int, run_python(code, tmp_path).split())
    assert saving < size / 5
    assert loading < size / 2 + size / 5


def rounded_by_rows(weight, dtype):
    scale = weight.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
    return (weight / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float() * scale


class CastsToItsChild(nn.Module):
    _keep_in_fp32_modules = ["exact"]

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.exact, self.exactly = mlp(), nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, x):
        return self.exactly(self.exact(self.body(x.to(self.body[0][0].weight.dtype))))


@pytest.mark.parametrize("door", ["stream", "save", "convert"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_narrow_storage_rounds_the_matrices_and_nothing_else(dtype, door, tmp_path):
    plain, model = streamed_twin(
        CastsToItsChild, tmp_path, budget="70KB", storage_dtype=dtype if door == "stream" else None
    )
    if door == "save":
        headrace.save(model, tmp_path / "out", storage_dtype=dtype)
    if door == "convert":
        run_program("convert", tmp_path, tmp_path / "out", "--storage-dtype", dtype, "--keep-wide", "exact", check=True)
    if door != "stream":
        headrace.stream(model, tmp_path / "out", budget="70KB")
    for name, weight in plain.named_parameters():
        if weight.dim() == 2 and name != "exact.weight":
            weight.data = rounded_by_rows(weight.data, dtype) if dtype.itemsize == 1 else weight.data.to(dtype).float()
        assert_agrees(model.get_parameter(name), weight, 1e-6)
    written = headrace.stats(model).bytes_written
    for _ in range(4):
        assert_agrees(model(X), plain(X))
    assert (written > 0) == (door == "stream")
    assert headrace.stats(model).bytes_written <= (5 * 128 * 132 * dtype.itemsize if written else 0)


def test_a_table_that_is_the_output_layer_too_keeps_16_bits(tmp_path):
    plain = transformers_model("gpt2")[0]
    plain.save_pretrained(tmp_path)
    headrace.save(plain, tmp_path / "saved", storage_dtype="fp8")
    run_program("convert", tmp_path, tmp_path / "converted", "--storage-dtype", "fp8", check=True)
    for model in (
        headrace.load(tmp_path, storage_dtype="fp8"),
        *(headrace.load(tmp_path / f) for f in ("saved", "converted")),
    ):
        assert torch.equal(model.lm_head.weight.clone(), plain.lm_head.weight.half().float())
        assert_agrees(
            model.transformer.wpe.weight, rounded_by_rows(plain.transformer.wpe.weight, torch.float8_e4m3fn), 1e-6
        )


def test_narrowing_never_overflows_silently():
    values = torch.tensor([448.0, 465, 1000, 70000]).diag()
    narrow = headrace.stream(nn.ParameterList([values.clone()]), storage_dtype="e4m3")
    assert_agrees(narrow[0], values, 1e-6)
    with pytest.warns(UserWarning, match="'0' holds 1 values too large for float16"):
        half = headrace.stream(nn.ParameterList([values.clone()]), storage_dtype="fp16")
    assert half[0].diag().tolist() == [448, 465, 1000, 65504]


@pytest.mark.parametrize("kind", ["llama", "mixtral", "resnet"])
def test_a_scaled_file_reloads_here_and_fails_in_transformers(kind, tmp_path):
    plain, inputs = transformers_model(kind)
    plain.save_pretrained(tmp_path)
    model = headrace.load(tmp_path, storage_dtype="fp8")
    headrace.save(model, tmp_path / "out")
    assert_agrees(headrace.load(tmp_path / "out", budget="70KB")(**inputs).logits, model(**inputs).logits)
    assert_agrees(model(**inputs).logits, plain(**inputs).logits, 0.2)
    with pytest.raises(RuntimeError, match=r"(?i)mismatch|conversion"):
        type(plain).from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("change", [copy.deepcopy, lambda model: model.double()])
def test_a_copy_of_an_edited_fp8_model_is_not_saved_partly_scaled(change, tmp_path):
    model = headrace.stream(mlp(), storage_dtype="fp8")
    model[0][0].weight.data.add_(1)
    headrace.save(model := change(model), tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name, parameter in model.named_parameters():
        assert_agrees(saved[name].to(parameter.dtype), parameter.clone(), 0.01)


def test_version_1_of_the_scaled_format_and_of_ties(tmp_path):
    rows = torch.tensor([[0x38, 0xC0, 0, 0, 0x40, 0x40], [0x7E, 0x01, 0, 0, 0, 0x3F]], dtype=torch.uint8)
    metadata = {"headrace.scaled.version": "1", "headrace.scaled.tensor.w": "F8_E4M3 2 2"}
    metadata |= {"headrace.tied.version": "1", "headrace.tied.tensor.v": "w"}
    safetensors.torch.save_file({"w": rows}, tmp_path / "model.safetensors", metadata)
    expected = [[3, -6], [224, 2**-10]]
    assert {name: t.tolist() for name, t in headrace.load_state_dict(tmp_path).items()} == {
        "w": expected,
        "v": expected,
    }


def test_a_compiled_model_is_saved_as_it_is_now(tmp_path):
    model = headrace.compile_regions(mlp(), backend="eager")
    model.append(nn.Linear(128, 2))
    headrace.save(model, tmp_path)
    torch.testing.assert_close(stored(tmp_path), dict(model.state_dict()), rtol=0, atol=0)


class Counter(nn.Linear):
    count = 0

    def get_extra_state(self):
        return torch.tensor(self.count)

    def set_extra_state(self, state):
        self.count = int(state)


def test_streaming_keeps_extra_state_and_gradient_hooks(tmp_path):
    saved, model = Counter(2, 2), Counter(2, 2)
    saved.count = 7
    headrace.save(saved, tmp_path)
    model.bias.register_hook(lambda gradient: 3 * gradient)
    headrace.stream(model, tmp_path)(torch.ones(2)).sum().backward()
    assert (model.count, model.bias.grad.tolist()) == (7, [3, 3])
