"""storage_dtype="int8" and "int4": the blocks that each tensor gets, their values, and the files that hold them."""

import copy
import json
import os
import pty

import gguf
import peft
import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from torch import nn

import headrace
from headrace.compat import accelerate
from support import gguf_files
from support.models import run_program

IDS = torch.arange(3, 15)[None]
TENSOR_KEY = "headrace.blocks.tensor."
# Of normal values, relative to their deviation.
LARGEST_ERRORS = {"Q4_K": 0.078, "Q4_1": 0.078, "Q5_K": 0.04, "Q5_1": 0.04, "Q6_K": 0.019, "Q8_0": 0.0055}
SIZES = {"vocab_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(hidden_size=256, intermediate_size=288, **SIZES),
    "tied": lambda: transformers.LlamaConfig(hidden_size=96, intermediate_size=2048, tie_word_embeddings=True, **SIZES),
    "mixtral": lambda: transformers.MixtralConfig(hidden_size=256, intermediate_size=96, num_local_experts=4, **SIZES),
    "gpt2": lambda: transformers.GPT2Config(n_embd=256, n_layer=1, n_head=4, vocab_size=96, n_positions=32),
}


def source_of(family, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]())
    model.to(torch.bfloat16).save_pretrained(folder / "source")
    return folder / "source"


def convert(source, folder, storage, *flags):
    result = run_program("convert", source, folder, "--storage-dtype", storage, *flags)
    assert result.returncode == 0, result.stderr
    return folder


def raw(folder):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


def types_in(folder):
    entries = raw(folder)[1].items()
    return {key.removeprefix(TENSOR_KEY): text.split()[0] for key, text in entries if key.startswith(TENSOR_KEY)}


def dequantized(folder):
    """Read with safetensors and gguf alone."""
    tensors, metadata = raw(folder)
    for name in types_in(folder):
        type, *shape = metadata[TENSOR_KEY + name].split()
        values = gguf.dequantize(tensors[name].numpy(), gguf.GGMLQuantizationType[type])
        tensors[name] = torch.from_numpy(values).view([int(size) for size in shape])
    return {name: tensor.float() for name, tensor in tensors.items()}


def assert_same_tensors(first, second):
    assert types_in(first) == types_in(second)
    torch.testing.assert_close(raw(first)[0], raw(second)[0], rtol=0, atol=0)


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


@pytest.mark.parametrize(("family", "storage"), [*((family, "int4") for family in CONFIGS), ("mixtral", "int8")])
def test_every_way_gives_the_same_blocks_and_gguf_reads_them(family, storage, tmp_path):
    source = source_of(family, tmp_path)
    converted = convert(source, tmp_path / "converted", storage)
    values, original = dequantized(converted), dequantized(source)
    assert len(types_in(converted)) >= 5
    for name, tensor in original.items():
        limit = LARGEST_ERRORS.get(types_in(converted).get(name), 0)
        assert (values[name] - tensor).norm() <= limit * tensor.norm(), name

    safetensors.torch.save_file(values, source_of(family, tmp_path / "plain") / "model.safetensors", {"format": "pt"})
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain/source", dtype=torch.float32)
    models = {
        "in place": headrace.load(converted, budget="300kB", exact=True),
        "spilled": headrace.load(source, budget="300kB", storage_dtype=storage, exact=True),
        "again": headrace.load(converted, storage_dtype=getattr(torch, storage), exact=True),
    }
    assert headrace.stats(models["in place"]).bytes_written == 0 < headrace.stats(models["spilled"]).bytes_written
    for label, model in models.items():
        torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=1e-4)
        headrace.save(model, tmp_path / label)
        assert_same_tensors(tmp_path / label, converted)
    torch.testing.assert_close(logits(headrace.load(converted)), logits(plain), rtol=0, atol=0.05)

    ordinary = transformers.AutoModelForCausalLM.from_pretrained(source)
    for model in (ordinary, headrace.load(source, budget="300kB"), models["in place"]):
        headrace.save(model, tmp_path / "saved", storage_dtype=storage)
        assert_same_tensors(tmp_path / "saved", converted)
    assert_same_tensors(convert(converted, tmp_path / "twice", storage), converted)
    assert_same_tensors(convert(converted, tmp_path / "not wider", "int8"), converted)
    assert json.loads((tmp_path / "in place/config.json").read_text())["dtype"] == "bfloat16"


def test_sensitive_tensors_get_more_bits(tmp_path):
    expected = {
        "model.embed_tokens.weight": ((8, 256), "Q6_K"),
        "lm_head.weight": ((8, 96), "Q8_0"),
        "0.self_attn.q_proj.weight": ((8, 256), "Q4_K"),
        "0.self_attn.o_proj.weight": ((8, 96), "Q4_1"),
        "0.self_attn.v_proj.weight": ((8, 256), "Q5_K"),
        "0.self_attn.qkv_proj.weight": ((8, 256), "Q5_K"),
        "0.attention.output.dense.weight": ((8, 256), "Q4_K"),
        "0.output.dense.weight": ((8, 256), "Q5_K"),
        "0.mlp.experts.down_proj": ((2, 8, 96), "Q5_1"),
        "0.mlp.experts.down_proj_bias": ((2, 256), None),
        "0.mlp.gate.weight": ((8, 256), None),
        "1.mlp.gate.weight": ((64, 32), "Q4_1"),
        "0.mlp.router.layer.weight": ((8, 256), None),
        "wpe.weight": ((8, 256), None),
        "cls_token": ((1, 1, 256), None),
        "odd.weight": ((8, 100), None),
        "named.weight": ((8, 256), None),
        "empty.weight": ((0, 256), None),
        "conv.weight": ((128, 256, 3, 3), "Q4_K"),
        "small_conv.weight": ((4, 256, 3, 3), "Q8_0"),
        "0.DenseReluDense.wo.weight": ((8, 256), None),
        "short_rows": ((2, 8, 32), "Q4_1"),
    }
    tensors = {name: torch.randn(shape) for name, (shape, _) in expected.items()}
    headrace.save_state_dict(tensors | {"indices": torch.ones(8, 256, dtype=torch.int64)}, tmp_path / "source")
    out = convert(tmp_path / "source", tmp_path / "out", "int4", "--keep-wide", "named")
    assert types_in(out) == {name: type for name, (_, type) in expected.items() if type}
    values = dequantized(out)
    torch.testing.assert_close({name: x.float() for name, x in headrace.load_state_dict(out).items()}, values)
    torch.testing.assert_close({name: values[name] for name in tensors}, tensors, rtol=0, atol=0.5)

    listed = json.loads(run_program("inspect", out, "--json", "--check").stdout)["tensors"]
    assert {x["name"]: x["dtype"] for x in listed if x["dtype"].startswith("Q")} == types_in(out)
    plans = [run_program("plan", out, "--json"), run_program("plan", out, "--json", "--storage-dtype", "int8")]
    before, after = (json.loads(each.stdout)["total_bytes"] for each in plans)
    assert before - after == 8 * (256 * 4 - 272)  # Only the one that was kept wide is left to quantize.


def test_convolutions_are_quantized_and_train_as_their_values_do(tmp_path):
    plain = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.Conv2d(32, 1024, 3), nn.Conv2d(1024, 32, 1), nn.ConvTranspose2d(32, 8, 2)
    )
    plain._keep_in_fp32_modules = ["2"]
    model = headrace.stream(copy.deepcopy(plain), storage_dtype="int4")
    headrace.save(model, tmp_path)
    assert types_in(tmp_path) == {"1.weight": "Q4_1", "3.weight": "Q8_0"}
    plain.load_state_dict(dequantized(tmp_path))
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    for each in (model, headrace.stream(copy.deepcopy(plain), tmp_path, budget="4MB")):
        torch.testing.assert_close(each(x), plain(x))
        torch.testing.assert_close(*(torch.autograd.grad(net(x).sum(), x) for net in (each, plain)))
        with torch.no_grad():
            each[1].weight[5:9] *= 2
        expected = plain[1].weight.detach().clone()
        expected[5:9] *= 2
        assert torch.equal(each[1].weight, expected)


def test_the_bytes_depend_on_neither_threads_nor_budget(tmp_path):
    plain, threads = nn.Linear(768, 700), torch.get_num_threads()
    try:
        for count, budget in ((1, "300kB"), (3, "64MB")):
            torch.set_num_threads(count)
            model = headrace.stream(copy.deepcopy(plain), budget=budget, storage_dtype="int4")
            headrace.save(model, tmp_path / budget)
    finally:
        torch.set_num_threads(threads)
    assert types_in(tmp_path / "64MB") == {"weight": "Q4_K"}
    assert_same_tensors(tmp_path / "300kB", tmp_path / "64MB")


def test_an_edit_requantizes_only_what_it_touched(tmp_path):
    converted = convert(source_of("llama", tmp_path), tmp_path / "converted", "int4")
    model = headrace.load(converted, dtype=torch.bfloat16)
    headrace.save(model, tmp_path / "unedited")
    assert_same_tensors(tmp_path / "unedited", converted)
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    headrace.save(model, tmp_path / "ordinary")
    assert not types_in(tmp_path / "ordinary")
    headrace.save(model, tmp_path / "edited", storage_dtype="int4")
    assert types_in(tmp_path / "edited") == types_in(converted)
    before, after = dequantized(converted), dequantized(tmp_path / "edited")
    torch.testing.assert_close(after.pop("lm_head.weight"), 2 * before.pop("lm_head.weight"), rtol=0, atol=0.005)
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_the_blocks_of_a_gguf_file_are_copied_unless_they_are_much_wider(tmp_path):
    types = {"a": "Q2_K", "b": "Q4_K", "c": "Q8_0"}
    tensors = {name: gguf_files.encode(torch.randn(8, 256), type) for name, type in types.items()}
    gguf_files.write(tmp_path / "file.gguf", "unknown", tensors=tensors)
    out = convert(tmp_path / "file.gguf", tmp_path / "out", "int4")
    assert types_in(out) == types | {"c": "Q4_K"}
    assert all((raw(out)[0][name].numpy() == tensors[name].data).all() for name in "ab")

    model = nn.ParameterDict({name: nn.Parameter(torch.empty(8, 256)) for name in types})
    headrace.stream(model, tmp_path / "file.gguf")
    headrace.save(model, tmp_path / "plain")
    assert not types_in(tmp_path / "plain")
    headrace.save(model, tmp_path / "saved", storage_dtype="int4")
    assert_same_tensors(tmp_path / "saved", out)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e5])
def test_a_value_that_no_block_holds_is_refused_by_name(value, tmp_path):
    model = nn.Sequential(nn.Linear(256, 600))
    model[0].weight.data[-1, 7] = value
    headrace.save(model, tmp_path / "source")
    with pytest.raises(ValueError, match=r"'0\.weight' cannot be quantized"):
        headrace.stream(model, storage_dtype="int8")
    with pytest.raises(ValueError, match=r"'0\.weight' cannot be quantized"):
        headrace.save(model, tmp_path / "out", storage_dtype="int4")
    result = run_program("convert", tmp_path / "source", tmp_path / "out", "--storage-dtype", "int4")
    assert result.returncode != 0
    assert "'0.weight' cannot be quantized" in result.stderr
    assert not list(tmp_path.glob("out/*.safetensors"))


def test_int4_is_only_for_storage(tmp_path):
    with pytest.raises(ValueError, match="cannot compute in int4"):
        headrace.stream(nn.Linear(32, 2), dtype="int4")
    with pytest.raises(ValueError, match="int4"):
        headrace.save_state_dict({"w": torch.empty(2, 2, dtype=torch.int4)}, tmp_path)


def test_a_loader_that_knows_no_blocks_fails(tmp_path):
    converted = convert(source_of("llama", tmp_path), tmp_path / "converted", "int8")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(converted)
    # The first release reads nothing from a file in which this is not "1".
    assert raw(converted)[1]["headrace.scaled.version"] == "1+blocks"


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("headrace.blocks.version", "2", "version '2'.*Upgrade"),
        ("headrace.blocks.version", None, "format's version is missing"),
        ("headrace.scaled.version", "2", "version '2'.*Upgrade"),
        (TENSOR_KEY + "weight", "Q9_Z 4 256", "type 'Q9_Z'.*Upgrade"),
        (TENSOR_KEY + "weight", "Q5_K 4 256", "'weight'.*cannot hold"),
        (TENSOR_KEY + "weight", "Q4_K 4 255", "'weight'.*cannot hold"),
        (TENSOR_KEY + "weight", "Q4_K 1024", "'weight'.*cannot hold"),
        (TENSOR_KEY + "weight", "Q4_K 4 0", "'weight'.*cannot hold"),
        (TENSOR_KEY + "other", "Q4_K 4 256", "'other'.*tensor is missing"),
    ],
)
def test_a_wrong_description_is_refused(key, text, message, tmp_path):
    headrace.save(nn.Linear(256, 4), tmp_path, storage_dtype="int4")
    tensors, metadata = raw(tmp_path)
    metadata = {name: value for name, value in (metadata | {key: text}).items() if value}
    safetensors.torch.save_file(tensors, tmp_path / "wrong.safetensors", metadata)
    with pytest.raises(headrace.CheckpointError, match=message):
        headrace.load_state_dict(tmp_path / "wrong.safetensors")


@pytest.mark.parametrize("call", ["stream", "save"])
def test_progress_is_shown_on_a_terminal_only(call, tmp_path, capfd):
    def quantize():
        getattr(headrace, call)(nn.Linear(256, 64), *([tmp_path] if call == "save" else []), storage_dtype="int4")

    quantize()
    assert capfd.readouterr() == ("", "")
    (screen, terminal), errors = pty.openpty(), os.dup(2)
    try:
        os.dup2(terminal, 2)
        quantize()
        os.write(terminal, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(screen, 4096)
    finally:
        os.dup2(errors, 2)
        for descriptor in (screen, terminal, errors):
            os.close(descriptor)
    assert shown.startswith(b"\rQuantizing ")
    assert shown.endswith(b"\r\x1b[Kend")


def test_the_other_doors_open_the_file_and_lora_trains_on_it(tmp_path):
    converted = convert(source_of("llama", tmp_path), tmp_path / "converted", "int4")
    plain = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"]())
    plain.load_state_dict(dequantized(converted))
    for place in ("cpu", "disk"):
        with accelerate.init_empty_weights():
            model = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"]())
        places = {"model": place, "lm_head": "cpu"}
        accelerate.load_checkpoint_and_dispatch(model, converted, places, offload_folder=tmp_path / "offload")
        torch.testing.assert_close(logits(model), logits(plain), rtol=0, atol=0.05)

    gradients = []
    for base in (headrace.load(converted, budget="300kB"), plain):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        tuned(IDS, labels=IDS).loss.backward()
        gradients.append({name: x.grad for name, x in tuned.named_parameters() if x.requires_grad})
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
