"""State dicts, with the safetensors package as the reference."""

import json
import os
import pickle
import struct
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from support.models import mlp, run_python

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.uint64),
    *(torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex64),
]


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().flatten().view(torch.uint8).tolist()


def assert_same(actual, expected):
    assert {name: raw(t) for name, t in actual.items()} == {name: raw(t) for name, t in expected.items()}


def load_with_safetensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(path).items()}


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 9), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    count = torch.Size(shape).numel() * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8, generator=generator)
    return data.view(dtype).view(shape) if count else torch.empty(shape, dtype=dtype)


@settings(derandomize=True, deadline=None, database=None, max_examples=600 if os.getenv("HEADRACE_EXHAUSTIVE") else 60)
@given(st.dictionaries(st.text(max_size=12), tensors(), max_size=8), st.sampled_from([0, 500, "5GB"]))
def test_random_state_dicts_cross_both_ways(tmp_path_factory, state, limit):
    folder = tmp_path_factory.mktemp("crossing")
    headrace.save_state_dict(state, folder, max_shard_size=limit)
    assert_same(load_with_safetensors(folder), state)
    assert_same(headrace.load_state_dict(folder), state)
    safetensors.torch.save_file(state, folder / "theirs")
    assert_same(headrace.load_state_dict(folder / "theirs"), state)


def test_packed_four_bit_floats_cross_both_ways(tmp_path):
    state = {"w": torch.arange(12, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).view(3, 4)}
    headrace.save_state_dict(state, tmp_path)
    assert_same(load_with_safetensors(tmp_path), state)
    assert_same(headrace.load_state_dict(tmp_path, dtype="fp16"), state)


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float32, "fp16"])
def test_tensors_that_span_several_requests(dtype, cold, tmp_path):
    state = {"odd": torch.arange(3), "a": torch.randn(3001, 1001).bfloat16(), "b": torch.randn(1_500_001).double()}
    headrace.save_state_dict(state, tmp_path)
    assert all(torch.equal(t, state[name]) for name, t in load_with_safetensors(tmp_path).items())
    with open(tmp_path / "model.safetensors", "rb") as file:
        file.read()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED if cold else os.POSIX_FADV_NORMAL)
    for name, tensor in headrace.load_state_dict(tmp_path, dtype=dtype).items():
        target = {None: state[name].dtype, "fp16": torch.half}.get(dtype, dtype) if name != "odd" else torch.int64
        torch.testing.assert_close(tensor, state[name].to(target), rtol=0, atol=0)
        tensor.resize_(tensor.numel() + 1)


def test_shards_are_cut_and_named_as_the_hub_library_does(tmp_path):
    import huggingface_hub

    state = {f"t{i}": torch.zeros(size, dtype=torch.uint8) for i, size in enumerate([600, 300, 2500, 200, 0, 1000, 1])}
    headrace.save_state_dict(state, tmp_path, max_shard_size="1KB", variant="fp16")
    pattern = "model.fp16{suffix}.safetensors"
    theirs = huggingface_hub.split_torch_state_dict_into_shards(state, filename_pattern=pattern, max_shard_size="1KB")
    index = json.loads((tmp_path / "model.safetensors.index.fp16.json").read_text())
    assert index == {"metadata": theirs.metadata, "weight_map": theirs.tensor_to_filename}


def test_views_and_ties(tmp_path):
    base = torch.randn(6, 8)
    state = {"first": base, "turned": base.T, "part": base[2:4], "again": base.detach(), "wide": base[0].expand(3, 8)}
    headrace.save_state_dict(state, tmp_path, max_shard_size=100)
    assert set(load_with_safetensors(tmp_path)) == set(state) - {"again"}
    loaded = headrace.load_state_dict(tmp_path)
    assert_same(loaded, state)
    assert loaded["again"] is loaded["first"]


def test_a_cast_that_overflows_clamps_and_says_so(tmp_path):
    headrace.save_state_dict({"large": torch.tensor([448.0, 70000])}, tmp_path)
    with pytest.warns(UserWarning, match="'large' holds 1 values too large for float16"):
        assert headrace.load_state_dict(tmp_path, dtype="fp16")["large"].tolist() == [448, 65504]


@pytest.mark.parametrize(
    "wrong",
    [3, torch.empty(2, device="meta"), torch.eye(2).to_sparse(), torch.zeros(2, dtype=torch.complex128)],
    ids=["number", "meta", "sparse", "complex128"],
)
def test_what_cannot_be_saved_is_named_and_the_old_checkpoint_stays(wrong, tmp_path):
    old = {"a": torch.ones(2)}
    headrace.save_state_dict(old, tmp_path)
    with pytest.raises(ValueError, match="'b'"):
        headrace.save_state_dict({"a": torch.zeros(2), "b": wrong}, tmp_path)
    assert_same(headrace.load_state_dict(tmp_path), old)


def test_a_full_disk_leaves_the_old_checkpoint_and_no_litter(tmp_path):
    headrace.save_state_dict({"a": torch.ones(2)}, tmp_path)
    code = """
import resource, sys, torch, headrace
save = headrace.save_state_dict
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    save({"a": torch.zeros(2), "b": torch.zeros(1 << 20)}, sys.argv[1], max_shard_size=10)
except headrace.CheckpointError as error:
    print(error)
"""
    assert str(tmp_path) in run_python(code, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert headrace.load_state_dict(tmp_path)["a"].tolist() == [1, 1]


def test_a_process_killed_while_saving_leaves_one_whole_checkpoint(tmp_path):
    code = """
import itertools, os, signal, sys, time, torch, headrace
save = headrace.save_state_dict
for delay in range(25):
    if (child := os.fork()) == 0:
        for step in itertools.count(1000 * delay):
            save({str(i): torch.tensor([step] * 2000) for i in range(4)}, sys.argv[1], max_shard_size=1)
    time.sleep(0.02 + delay / 1000)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    print(len(torch.cat(list(headrace.load_state_dict(sys.argv[1]).values())).unique()))
"""
    headrace.save_state_dict({"0": torch.zeros(1)}, tmp_path)
    assert run_python(code, tmp_path).split() == ["1"] * 25


@pytest.mark.parametrize("form", ["zip", "old", "deflated", "sharded", "nested", "strided"])
def test_legacy_pickles_load_and_stream(form, tmp_path):
    state, path = mlp().state_dict(), tmp_path / "pytorch_model.bin"
    if form == "strided":
        state["0.0.weight"] = state["0.0.weight"].T.contiguous().T
    torch.save({"state_dict": state} if form == "nested" else state, path, _use_new_zipfile_serialization=form != "old")
    if form == "deflated":
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "new", "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        (tmp_path / "new").rename(path)
    if form == "sharded":
        homes = {name: f"pytorch_model-0000{1 + ('bias' in name)}-of-00002.bin" for name in state}
        for home in set(homes.values()):
            torch.save({name: t for name, t in state.items() if homes[name] == home}, tmp_path / home)
        path.unlink()
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_same(headrace.load_state_dict(tmp_path), state)
    assert_same(headrace.load_state_dict(tmp_path, dtype="bf16"), {name: t.bfloat16() for name, t in state.items()})
    with headrace.init_empty_weights():
        model = mlp()
    headrace.stream(model, tmp_path, budget="100KB")
    assert_same({name: t.clone() for name, t in model.state_dict().items()}, state)
    assert (headrace.stats(model).bytes_written == 0) == (form in ("zip", "sharded", "nested"))


def test_a_pickle_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Maker(), 2))
    with pytest.raises(headrace.CheckpointError, match="could run code"):
        headrace.load_state_dict(tmp_path)
    assert not (tmp_path / "made").exists()


def packed(header, data=bytes(8)):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(**changes):
    return {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}


BROKEN = {
    "empty": b"",
    "LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML": b"\n<html><body>Not found</body></html>",
    "GGUF": b"GGUF" + bytes(40),
    "zeros": bytes(100),
    "ends inside its header": packed(entry())[:20],
    "describes 8 bytes of data, but 7": packed(entry(), bytes(7)),
    "too long": packed(entry(), bytes(9)),
    "the limit is 100,000,000": struct.pack("<Q", 1 << 40) + b"{}",
    "takes 12 bytes": packed(entry(shape=[3])),
    "too large": packed(entry(shape=[2**61 + 1, 2])),
    "'Q8'": packed(entry(dtype="Q8")),
    "overlap": packed(entry() | {"v": entry()["w"]}),
    "two tensors have the name": packed(json.dumps(entry())[:-1] + ", " + json.dumps(entry())[1:]),
    "64 levels": packed(json.dumps(entry(extra=0)).replace('"extra": 0', '"extra": ' + "[" * 99 + "]" * 99)),
    "64 dimensions": packed(entry(shape=[1] * 99 + [2])),
    "Upgrade headrace": packed(entry() | {"__metadata__": {"headrace.scaled.version": "2"}}),
    "missing": None,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_shard_is_named_with_its_cause(cause, tmp_path):
    headrace.save_state_dict({name: torch.zeros(2) for name in "uwx"}, tmp_path, max_shard_size=8)
    shard = tmp_path / "model-00002-of-00003.safetensors"
    shard.unlink()
    if BROKEN[cause] is not None:
        shard.write_bytes(BROKEN[cause])
    with pytest.raises(headrace.CheckpointError, match=f"{shard.name}.*{cause}"):
        headrace.load_state_dict(tmp_path)


def test_unaligned_data_and_unknown_fields_load(tmp_path):
    header = json.dumps(entry(extra={"shape": "x"}) | {"__metadata__": None})
    (tmp_path / "any name").write_bytes(packed(header + " " * (len(header) % 2 + 1), struct.pack("<2f", 1.5, -2)))
    assert headrace.load_state_dict(tmp_path / "any name", dtype="bf16")["w"].tolist() == [1.5, -2]


@pytest.mark.parametrize("outside", ["../w.safetensors", "/w.safetensors"])
def test_an_index_cannot_leave_its_folder(outside, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": outside}}))
    with pytest.raises(headrace.CheckpointError, match="must be a file beside its index"):
        headrace.load_state_dict(tmp_path)


def test_variants_in_both_namings_side_by_side(tmp_path):
    stem = "diffusion_pytorch_model"
    for value, shard, index in [
        (1, f"{stem}.fp16-00001-of-00001.safetensors", f"{stem}.safetensors.index.fp16.json"),
        (2, f"{stem}-00001-of-00001.ema.safetensors", f"{stem}.safetensors.ema.index.json"),
    ]:
        safetensors.torch.save_file({"w": torch.tensor(value)}, tmp_path / shard)
        (tmp_path / index).write_text(json.dumps({"weight_map": {"w": shard}}, indent=1), "utf-8-sig", newline="\r\n")
    assert [headrace.load_state_dict(tmp_path, variant=v)["w"].item() for v in ("fp16", "ema")] == [1, 2]
    with pytest.raises(headrace.CheckpointError, match=r"no variant 'bf16'.*'ema', 'fp16'"):
        headrace.load_state_dict(tmp_path, variant="bf16")
