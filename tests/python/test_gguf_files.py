"""GGUF files as files: their values, their parts, the commands that show them, and those that are broken."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch

import headrace
from support import gguf_files
from support.gguf_families import make
from support.gguf_files import BLOCK_TYPES, PLAIN_TYPES, Encoded
from support.models import run_program


def any_bytes(type, shape, seed=0):
    """Every bit is random, so the scales include zeros, subnormal numbers, infinities and NaNs."""
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    data = np.random.default_rng(seed).integers(0, 256, (*shape[:-1], shape[-1] // length * size), dtype=np.uint8)
    return Encoded(type, data)


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor(name=b"w", sizes=(32, 2), type=8, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type, offset)


def entry(key, type, payload):
    return text(key) + struct.pack("<I", type) + payload


def packed(tensors=None, entries=(), data=68, version=3, counts=None):
    tensors = [tensor()] if tensors is None else tensors
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(entries))))
    header += b"".join([*entries, *tensors])
    return header + bytes(-len(header) % 32 + data)


def refusal(function, *arguments, **options):
    with pytest.raises(headrace.CheckpointError) as caught:
        function(*arguments, **options)
    assert "\x1b" not in str(caught.value)
    return str(caught.value)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("type", [*PLAIN_TYPES, *BLOCK_TYPES])
def test_values_have_the_bits_that_the_gguf_package_gives(type, tmp_path):
    shapes = {"stack": (3, 70, 2304), "vector": (512,), "row": (1, 256)}
    tensors = {name: any_bytes(type, shape) for name, shape in shapes.items()}
    loaded = headrace.load_state_dict(gguf_files.write(tmp_path / "a.gguf", "any", tensors=tensors), dtype="float32")
    for name, encoded in tensors.items():
        actual, expected = loaded[name], torch.from_numpy(encoded.values())
        assert actual.shape == shapes[name]
        assert torch.equal(actual.isnan(), expected.isnan())
        assert torch.equal(actual[~actual.isnan()].view(torch.int32), expected[~actual.isnan()].view(torch.int32))


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_any_part_opens_the_whole_at_any_alignment(alignment, tmp_path):
    tensors = {f"w{n}": gguf_files.encode(np.full((n + 1, 32), n), "Q8_0") for n in range(5)}
    tensors["count"] = np.arange(7, dtype=np.int16)
    for parts, name in ((1, "a.gguf"), (3, "a-00002-of-00003.gguf")):
        if parts == 1 or alignment is None:
            gguf_files.write(tmp_path / "a.gguf", "any", tensors=tensors, parts=parts, alignment=alignment)
            loaded = headrace.load_state_dict(tmp_path / name)
            assert torch.equal(loaded.pop("count"), torch.arange(7, dtype=torch.int16))
            assert {k: v.tolist() for k, v in loaded.items()} == {k: tensors[k].values().tolist() for k in loaded}
            assert len(loaded) == 5


@pytest.mark.parametrize("name", ["old.gguf", "LOUD.GGUF", "sha256-0123"])
def test_version_2_opens_under_any_name(name, tmp_path):
    (tmp_path / name).write_bytes(packed([tensor(sizes=(2,), type=0)], version=2, data=0) + struct.pack("<2f", 1, -2))
    assert headrace.load_state_dict(tmp_path / name)["w"].tolist() == [1, -2]


BROKEN = {
    "is empty": b"",
    "LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is not a GGUF file": b"tjgg" + bytes(60),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 0),
    "version 1": packed(version=1),
    "Upgrade headrace": packed(version=4),
    "ends inside its header": packed()[:40],
    "describes 68 bytes of data, but 67": packed(data=67),
    "tensors, and the limit is 1,048,576": packed(counts=(1 << 60, 0)),
    "metadata entries, and the limit is 65,536": packed(counts=(1, 1 << 60)),
    "longer than the limit of 100 MB": packed(entries=[entry(b"k", 8, struct.pack("<Q", (1 << 64) - 1))]),
    "the limit for all arrays is 4,194,304": packed(entries=[entry(b"k", 9, struct.pack("<IQ", 0, 1 << 40))]),
    "array of arrays": packed(entries=[entry(b"k", 9, struct.pack("<IQ", 9, 1))]),
    "'k' has the unknown type 13": packed(entries=[entry(b"k", 13, b"")]),
    "two metadata entries": packed(entries=[entry(b"k", 0, b"1")] * 2),
    "no power of two": packed(entries=[entry(b"general.alignment", 4, struct.pack("<I", 0))]),
    "Hadamard": packed(entries=[entry(b"prism.hadamard.version", 0, b"1")]),
    "is not plain text": packed([tensor(name=b"\x1b[2J")]),
    "two tensors have the name": packed([tensor(), tensor(offset=96)], data=200),
    "those before it end at 96": packed([tensor(), tensor(b"v", offset=64)], data=200),
    "9 dimensions": packed([tensor(sizes=(32,) * 9)]),
    "cannot be [4611686018427387904, 32]": packed([tensor(sizes=(32, 1 << 62))]),
    "not whole blocks of 256": packed([tensor(type=12)]),
    "as IQ2_XXS, which headrace does not read. It reads F32, F16, BF16, Q4_0,": packed([tensor(type=16)]),
    "the unknown type 212": packed([tensor(type=212)]),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_named_with_its_cause(cause, tmp_path):
    path = tmp_path / "a.gguf"
    path.write_bytes(BROKEN[cause])
    message = refusal(headrace.load, path)
    assert cause in message
    assert str(path) in message
    done = run_program("inspect", path)
    assert (done.returncode, done.stderr) == (1, f"headrace: {message}\n")


def test_parts_that_are_missing_renamed_or_of_another_model(tmp_path):
    def split(folder, names):
        (tmp_path / folder).mkdir()
        tensors = {name: np.zeros(2, np.float32) for name in names}
        gguf_files.write(tmp_path / folder / "a.gguf", "any", tensors=tensors, parts=2)
        return sorted((tmp_path / folder).iterdir())

    (first, second), (_, other), (_, longer) = split("x", "ab"), split("y", "ca"), split("z", "cdef")
    assert "must end in '-00001-of-00002.gguf'" in refusal(headrace.load, first.rename(tmp_path / "b.gguf"))
    (tmp_path / "b.gguf").rename(first)
    second.unlink()
    assert f"{second} is missing: the model is split into 2 files" in refusal(headrace.load, first)
    for wrong, cause in ((other, "two of them hold 'a'"), (longer, "should hold 2"), (first, "says that it is part 1")):
        second.write_bytes(wrong.read_bytes())
        assert cause in refusal(headrace.load, first)


UNUSABLE = {
    "it claims 3 blocks, and has tensors for 2": {"llama.block_count": 3},
    "the limit is 1024": {"llama.block_count": 1 << 31},
    "'llama.context_length' is missing": {"llama.context_length": None},
    "'llama.attention.head_count' cannot be '0'": {"llama.attention.head_count": 0},
    "cannot be '\\x1b[2J'": {"llama.rope.freq_base": "\x1b[2J"},
    "cannot be 'nan'": {"llama.attention.layer_norm_rms_epsilon": float("nan")},
    "which 7 heads": {"llama.attention.head_count": 7},
    "blocks differ in 'llama.attention.head_count_kv'": {"llama.attention.head_count_kv": [4, 2]},
    "scaled by 'magic'": {"llama.rope.scaling.type": "magic"},
    "only a part of each head": {"llama.rope.dimension_count": 16},
    "only an adapter": {"general.type": "adapter"},
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_metadata_that_gives_no_model(cause, tmp_path):
    assert cause in refusal(headrace.load, make("llama", tmp_path, "F16", metadata=UNUSABLE[cause])[0])


def test_unknown_architectures_and_tensors_are_not_guessed_at(tmp_path):
    tensors = {"blk.0.attn_q.scale": np.ones(1, np.float32)}
    path = gguf_files.write(tmp_path / "a.gguf", "rwkv\x1b", {"tokenizer.ggml.model": "rwkv"}, tensors)
    assert "architecture is 'rwkv\\x1b', and the known ones are llama, qwen2," in refusal(headrace.load, path)
    assert "has the tensor 'blk.0.attn_q.scale'" in refusal(headrace.load, gguf_files.write(path, "qwen2", {}, tensors))
    assert "neither a language model nor" in refusal(headrace.load, gguf_files.write(path, "other", {}, tensors))
    stack = {"blk.0.ffn_up_exps.weight": np.zeros((300_000, 1, 1), np.float16)}
    assert "more than 262,144 tensors" in refusal(headrace.load, gguf_files.write(path, "llama", {}, stack))
    assert "does not exist" in refusal(headrace.load, "models/mistyped.gguf")
    assert "GGUF: 'a.gguf'. Name the file" in refusal(headrace.load_state_dict, tmp_path)
    assert "--gguf-file: a.gguf." in refusal(headrace.load, tmp_path)


def test_inspect_shows_types_and_metadata_as_text(tmp_path):
    path, _ = make("llama", tmp_path, parts=2, metadata={"general.name": "\x1b[2Jmill"})
    shown = run_program("inspect", "--check", path)
    assert (shown.returncode, "\x1b" in shown.stdout) == (0, False)
    for line in ("in 2 files", "tokenizer.ggml.tokens: [320 texts]", "Q6_K [256, 512]", "Q4_K [256, 512]", "finite"):
        assert line in shown.stdout
    described = json.loads(run_program("inspect", "--json", path).stdout)
    expected = {
        each.name: (each.tensor_type.name, each.shape[::-1].tolist(), each.n_bytes)
        for part in tmp_path.glob("*.gguf")
        for each in gguf.GGUFReader(part).tensors
    }
    assert {each["name"]: (each["dtype"], each["shape"], each["bytes"]) for each in described["tensors"]} == expected
    assert described["metadata"]["general.name"] == "\x1b[2Jmill"


def test_plan_says_what_a_pass_reads(tmp_path):
    path, _ = make("llama-tied", tmp_path)
    plan = json.loads(run_program("plan", "--json", "--budget", "500KB", path).stdout)
    assert plan["total_bytes"] == sum(each.n_bytes for each in gguf.GGUFReader(path).tensors)
    model, read = headrace.load(path, budget="500KB", io="direct"), []
    with torch.no_grad():
        for _ in range(12):
            model(torch.tensor([[5]]))
            read.append(headrace.stats(model).bytes_read)
    assert (read[-1] - read[1]) / 10 == pytest.approx(plan["bytes_read_per_pass"], rel=0.1)


def test_run_uses_the_files_tokenizer_and_template(tmp_path):
    path, reference = make("llama", tmp_path)
    tokenizer = headrace.load_tokenizer(path)
    turn = [{"role": "user", "content": "the mill"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    expected = reference.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    options = ("--prompt", "the mill", "--max-new-tokens", 6, "--budget", "400KB", "--json", "--exact")
    done = run_program("run", tmp_path, "--gguf-file", path.name, *options)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["token_ids"] == expected.tolist()
