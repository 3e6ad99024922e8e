"""C++ programs on the installed package, beside Python. `make package` builds them."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import headrace
from support import gguf_families
from support.models import PROGRAM, assert_agrees, tokens, transformers_model

ROOT = Path(__file__).parents[2]
PEER, EXAMPLES = ROOT / "build/libtorch-tests/libtorch_tests", ROOT / "build/examples"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.register_buffer("gain", torch.rand(width))

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x)))) * self.gain


class Net(nn.Module):
    """As in tests/libtorch/models.h."""

    def __init__(self, width=128):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(300, width, padding_idx=0)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))
        self.head = nn.Linear(width, 300, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("seen", torch.tensor(7))

    def forward(self, ids):
        return self.head(self.blocks(self.table(ids))).tanh().square().mean()


def run(*command, status=0, **environment):
    """Nothing of Python is within the program's reach."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, timeout=540)
    assert done.returncode == status, done.stderr
    return done


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), name


def test_cpp_streams_a_gguf_file_in_place(tmp_path):
    path, reference = gguf_families.make("gpt2", tmp_path)
    x = torch.randn(5, 256)
    save_file({"x": x}, tmp_path / "x.safetensors")
    run(PEER, "gguf", path, tmp_path / "x.safetensors", tmp_path / "out")
    outputs, expected = headrace.load_state_dict(tmp_path / "out"), reference.transformer.h[0].attn.c_attn(x)
    assert 1e-3 < (outputs.pop("rounded") - expected).abs().max() < 0.05
    assert len(outputs) == 5
    for each in outputs.values():
        assert_agrees(each, expected)
    run(PEER, "copy", path, tmp_path / "copy")
    assert_same_bits(headrace.load_state_dict(tmp_path / "copy"), headrace.load_state_dict(path))


def test_cpp_changes_a_sharded_checkpoint_and_python_reads_it_back(tmp_path):
    state = Net().bfloat16().state_dict()
    headrace.save_state_dict(state | {"stray": torch.ones(2)}, tmp_path, max_shard_size="100KB", variant="half")
    assert run(PEER, "edit", tmp_path, tmp_path / "out").stdout == "stray\n"
    state["table.weight"] *= 2
    state["seen"] += 1
    loaded = headrace.load_state_dict(tmp_path / "out")
    assert_same_bits(loaded, state)
    assert loaded["head.weight"] is loaded["table.weight"]
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    del state["head.weight"]
    assert len(shards) > 2
    assert_same_bits({name: tensor for shard in shards for name, tensor in shard.items()}, state)


def test_every_dtype_crosses_bit_for_bit(tmp_path):
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8 uint8 uint16 complex64"
    noise = torch.randint(256, (9, 64), dtype=torch.uint8)
    tensors = {name: noise.clone().view(getattr(torch, name)) for name in names.split()} | {"bool": noise > 99}
    save_file(tensors, tmp_path / "model.safetensors")
    run(PEER, "copy", tmp_path, tmp_path / "out")
    assert_same_bits(load_file(tmp_path / "out/model.safetensors"), tensors)


@pytest.mark.parametrize("fault", ["absent", "truncated", "missing", "shape", "plenty", "1KB"])
def test_bad_input_gets_the_message_that_python_gives(fault, tmp_path):
    state = Net(64 if fault == "shape" else 128).state_dict()
    if fault == "missing":
        state["stray"] = state.pop("blocks.2.gain")
    if fault != "absent":
        headrace.save_state_dict(state, tmp_path)
    if fault == "truncated":
        os.truncate(tmp_path / "model.safetensors", 50_000)
    budget = fault if fault in ("plenty", "1KB") else "1MB"
    with pytest.raises(headrace.HeadraceError) as python:
        headrace.stream(Net(), tmp_path, budget=budget)
    message = run(PEER, "stream", tmp_path, budget, status=3).stderr
    assert message.replace("headrace::testing::", "") == f"{python.value}\n"


def test_one_exported_block_runs_every_streamed_layer(tmp_path):
    plain = Net()
    headrace.save(plain, tmp_path / "model")
    streamed = headrace.stream(Net(), tmp_path / "model", budget="200KB")
    length = torch.export.Dim("length", max=64)
    package = headrace.export_region(
        streamed.blocks[0], [torch.randn(2, 5, 128)], tmp_path / "block.pt2", dynamic_shapes=[{1: length}]
    )

    def region(inputs, package=package, status=0):
        headrace.save_state_dict(inputs, tmp_path / "in")
        return run(PEER, "region", package, tmp_path / "model", tmp_path / "in", tmp_path / "out", status=status)

    inputs = {str(count): torch.randn(2, count, 128) for count in (1, 5, 64)}
    assert int(region(inputs).stdout) > sum(p.nbytes for p in plain.blocks[0].parameters())  # It held a whole block.
    outputs = headrace.load_state_dict(tmp_path / "out")
    for name, x in inputs.items():
        assert_agrees(outputs[name], plain.blocks(x))
    for wrong in (torch.randn(2, 65, 128), torch.randn(3, 5, 128), torch.randn(2, 5, 128).double(), torch.randn(128)):
        assert re.search(r"takes input 0 as float32 of \[2, 1 to 64, 128\]", region({"x": wrong}, status=3).stderr)
    (tmp_path / "cut.pt2").write_bytes(package.read_bytes()[:5000])
    for broken in ("cut.pt2", "absent.pt2", "model/model.safetensors"):
        assert broken in region(inputs, tmp_path / broken, status=3).stderr


def test_a_region_edits_its_inputs_and_refuses_a_size_that_it_would_get_wrong(tmp_path):
    class Caching(nn.Module):
        def forward(self, cache):
            return cache.add_(1) * (2 if cache.shape[0] > 1 else 100)

    rows = [{0: torch.export.Dim.DYNAMIC}]
    package = headrace.export_region(Caching(), [torch.ones(5, 4)], tmp_path / "block.pt2", dynamic_shapes=rows)
    assert run(PEER, "window", package, 3).stdout == "48 36\n"
    assert "[2 or more, 4]" in run(PEER, "window", package, 1, status=3).stderr


def test_what_cannot_be_a_region_is_refused(tmp_path):
    class Editing(nn.Linear):
        def forward(self, x):
            return x @ self.weight.mul_(2)

    x = torch.ones(2, 4)
    for block, inputs, name, cause in [
        (Editing(4, 4), [x], "a.pt2", "edits 'weight'"),
        (nn.Linear(3, 3), [x], "a.pt2", "cannot be exported"),
        (nn.Linear(4, 4), [x, 2], "a.pt2", "are tensors"),
        (nn.Linear(4, 4), [x], "a.so", "with .pt2"),
    ]:
        with pytest.raises(ValueError, match=cause):
            headrace.export_region(block, inputs, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}


def training_config(stage):
    return {
        "optimizer": {"type": "AdamW", "params": ADAM},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_type": "linear"}},
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.05,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 200},
    }


@pytest.mark.parametrize(
    ("stage", "budget", "shares_memory"),
    [
        (3, ["2MB"], 1),
        (3, [], 0),
        (1, [], 1),
        *(pytest.param(*c, marks=pytest.mark.exhaustive) for c in [(3, ["2MB"], 0), (0, [], 0)]),
    ],
)
def test_training_passes_between_cpp_ranks_and_python(stage, budget, shares_memory, tmp_path):
    plain, batches = Net(), tokens(14 * 6).view(14, 6, -1)
    headrace.save(plain, tmp_path / "start")
    headrace.save_state_dict({"tokens": batches}, tmp_path / "batches")
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    for step, pair in enumerate(batches.split(2)):
        optimizer.param_groups[0]["lr"] = ADAM["lr"] * max(step - 1, 0) / 10
        optimizer.zero_grad()
        plain(pair).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        optimizer.step()

    def in_cpp(ranks, until):
        arguments = (PEER, "train", tmp_path, json.dumps(training_config(stage)), until, *budget)
        return run(PROGRAM, "launch", "--num-processes", ranks, *arguments, HEADRACE_SHARED_MEMORY=str(shares_memory))

    in_cpp(2, 3)
    (model := Net()).register_buffer("seen", model.seen, persistent=False)
    engine = headrace.initialize(model=model, config=training_config(stage))[0]
    engine.load_checkpoint(tmp_path / "run")
    for batch in batches[6:10]:
        engine.backward(engine(batch))
        engine.step()
    engine.save_checkpoint(tmp_path / "run")
    assert float(in_cpp(3, 7).stdout) == pytest.approx(plain(batches[0]).item(), rel=1e-4)
    start, end = Net().state_dict(), headrace.load_state_dict(tmp_path / "end")
    for name, weight in plain.named_parameters():
        assert_agrees(end[name] - start[name], weight - start[name], 0.01)


def test_a_rank_that_never_comes_is_named(tmp_path):
    job = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_PORT": "29731", "HEADRACE_TIMEOUT": "1"}
    assert "rank 1 did not come in time" in run(EXAMPLES / "train", tmp_path, status=1, **job).stderr
    assert "RANK is '2'" in run(EXAMPLES / "train", tmp_path, status=1, **job | {"RANK": "2"}).stderr


def test_the_training_example_learns_on_two_ranks_and_resumes(tmp_path):
    lines = [run(PROGRAM, "launch", "--num-processes", 2, EXAMPLES / "train", tmp_path).stdout for _ in range(2)]
    steps, losses = zip(*re.findall(r"step (\d+): loss (\S+)", "".join(lines)), strict=True)
    assert list(map(int, steps)) == list(range(1, 120, 10))
    assert max(map(float, losses[6:])) < float(losses[0]) / 5


def greedy(model, prompt, count):
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, pad_token_id=0)
    return ids[0, len(prompt) :].tolist()


def test_the_gpt2_example_continues_as_transformers_does(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=128, n_layer=3, n_head=2, vocab_size=300, initializer_range=0.3)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path)
    done = run(EXAMPLES / "generate", tmp_path, "25%", 12, 5, 6, 7)
    assert list(map(int, done.stdout.split())) == greedy(model, [5, 6, 7], 12)


@pytest.mark.hub
def test_the_gpt2_example_runs_the_real_model_in_128_mb():
    from huggingface_hub import hf_hub_download

    model, prompt = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2"), [7454, 2402, 257, 640]
    done = run(
        EXAMPLES / "generate", hf_hub_download("openai-community/gpt2", "model.safetensors"), "128MB", 12, *prompt
    )
    assert list(map(int, done.stdout.split())) == greedy(model, prompt, 12)
    _, process = map(float, re.findall(r"([\d.]+) MB", done.stderr))
    assert process < (600 if torch.version.cuda else 400)  # A CUDA build loads its own libraries too.


def test_a_cuda_build_of_pytorch_needs_no_toolkit(tmp_path):
    real, package = Path(torch.__file__).parent, tmp_path / "torch/share/cmake/Torch"
    package.mkdir(parents=True)
    (package / "TorchConfig.cmake").write_text('message(FATAL_ERROR "CUDA cannot be found")')
    (package / "TorchConfigVersion.cmake").symlink_to(real / "share/cmake/Torch/TorchConfigVersion.cmake")
    (tmp_path / "torch/include").symlink_to(real / "include")
    (tmp_path / "torch/lib").mkdir()
    (tmp_path / "torch/lib/libtorch_cuda.so").touch()
    options = [
        "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON",
        f"-DCMAKE_PREFIX_PATH={package.parent};{ROOT}/build/prefix",
    ]
    options += ["-DHEADRACE_LIBTORCH=ON", "-GNinja", f"-DCMAKE_MAKE_PROGRAM={PROGRAM.with_name('ninja')}"]
    for name, project in {"adapter": ROOT, "user": ROOT / "examples/cpp"}.items():
        run(PROGRAM.with_name("cmake"), "-S", project, "-B", tmp_path / name, *options, PATH="/usr/bin:/bin")
        assert f"{tmp_path}/torch/lib/libtorch_cpu.so" in (tmp_path / name / "build.ninja").read_text()


def test_the_engine_installs_and_links_without_python_or_pytorch(tmp_path):
    cmake, prefix = PROGRAM.with_name("cmake"), tmp_path / "prefix"
    environment = os.environ | {"PATH": "/usr/bin:/bin"}
    options = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("Python", "Python3", "Torch")]
    options += ["-DHEADRACE_UNITY=OFF"]  # Then ccache has every file from the main build.
    options += ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"] if Path("/usr/bin/ccache").exists() else []
    run(cmake, "-S", ROOT, "-B", tmp_path / "engine", *options, **environment)
    run(cmake, "--build", tmp_path / "engine", "-j", os.cpu_count(), **environment)
    run(cmake, "--install", tmp_path / "engine", "--prefix", tmp_path / "elsewhere", **environment)
    (tmp_path / "elsewhere").rename(prefix)
    run(cmake, "-S", ROOT / "examples/cpp", "-B", tmp_path / "user", f"-DCMAKE_PREFIX_PATH={prefix}", **environment)
    run(cmake, "--build", tmp_path / "user", **environment)

    model = transformers_model("llama")[0]
    model.save_pretrained(tmp_path / "model")
    sums = run(tmp_path / "user/row_sums", tmp_path / "model", "lm_head.weight").stdout.split()
    assert_agrees(torch.tensor(list(map(float, sums))), model.lm_head.weight.sum(1))
    assert "lm_head" in run(prefix / "bin/headrace", "inspect", tmp_path / "model").stdout
    assert not re.search(
        "torch|python", run("/usr/bin/ldd", tmp_path / "user/row_sums").stdout.replace(str(tmp_path), "")
    )
    included = {name for path in prefix.rglob("*.h") for name in re.findall(r'#include ["<](.*)[">]', path.read_text())}
    assert {
        name for name in included if not name.startswith("headrace/") and not name.replace("_", "").isalpha()
    } == set()
    missing = run(
        cmake,
        "-S",
        ROOT / "tests/libtorch",
        "-B",
        tmp_path / "more",
        f"-DCMAKE_PREFIX_PATH={prefix}",
        status=1,
        **environment,
    )
    assert "-DHEADRACE_LIBTORCH=ON" in missing.stderr
