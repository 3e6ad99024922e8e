"""The package as users get it: from source, and as a wheel. Each is used outside the checkout, with no compiler."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.generating import byte_tokenizer
from support.models import transformers_model, without_privileges

ROOT = Path(__file__).parents[2]

TRAINING = """
import ctypes, pathlib
# As on aarch64, where importing PyTorch does not make its OpenMP runtime global.
load = ctypes.CDLL
ctypes.CDLL = lambda name, mode=0, **rest: load(name, 0 if "global_deps" in str(name) else mode, **rest)

import torch, headrace
model, config = torch.nn.Linear(300, 300, bias=False), {"optimizer": {"type": "Adam", "params": {"lr": 0.5}}}
before = model.weight.detach().clone()
engine = headrace.initialize(model=model, config=config, budget="2MB")[0]
engine.backward(engine(torch.ones(300)).sum())
engine.step()
assert torch.allclose(model.weight.clone(), before - 0.5, atol=1e-4) and headrace.stats(engine).bytes_written

maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
(runtime,) = {line.split()[-1] for line in maps if "libgomp" in line}
assert pathlib.Path(torch.__file__).parent.resolve() in pathlib.Path(runtime).parents
"""


def manylinux_wheel(folder):
    subprocess.run(["make", "wheel", f"DIST={folder}", f"PYTHON={sys.executable}"], cwd=ROOT, check=True)
    (wheel,) = folder.iterdir()
    shown = subprocess.run([ROOT / ".venv/bin/auditwheel", "show", wheel], capture_output=True, text=True, check=True)
    assert 'platform tag: "manylinux' in " ".join(shown.stdout.split())
    return wheel


@pytest.mark.parametrize("folder", ["cli", "python/binding"])
def test_a_folder_compiles_as_one_file_as_it_does_in_an_installation(folder):
    """The sanitizers' builds show the same for the engine."""
    sources = sorted(str(path) for path in (ROOT / folder).resolve().glob("*.cpp"))
    commands = json.loads((ROOT / "build/dev/compile_commands.json").read_text())
    words = shlex.split(next(each["command"] for each in commands if each["file"] == sources[0]))
    text = "".join(f'#include "{source}"\n' for source in sources)
    subprocess.run([*words[: words.index("-o")], "-fsyntax-only", "-xc++", "-"], input=text, text=True, check=True)


@pytest.mark.exhaustive
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("kind", ["source", "wheel"])
def test_an_installation_runs_and_trains_with_no_compiler_and_a_read_only_home(kind, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    packages = next(tmp_path.glob("lib/*/site-packages"))
    before = {*packages.iterdir(), *(tmp_path / "bin").iterdir()}
    source = ROOT if kind == "source" else manylinux_wheel(tmp_path / "dist")
    subprocess.run([tmp_path / "bin/pip", "install", "--no-deps", source], check=True)
    added = {*packages.iterdir(), *(tmp_path / "bin").iterdir()} - before
    assert {path.name for path in added if path.suffix != ".dist-info"} == {"headrace"}
    # The dependencies are borrowed, to spare their download. That does not bring the checkout along.
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))

    plain, tokenizer, folder = transformers_model("llama")[0], byte_tokenizer(), tmp_path / "model"
    plain.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    options = ["--prompt", "abc", "--no-chat-template", "--max-new-tokens", "3", "--json"]
    command = [tmp_path / "bin/headrace", "run", folder, *options]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": "/nowhere"}, stdout=subprocess.PIPE, check=True)
    prompt = torch.tensor([tokenizer("abc").input_ids])
    assert json.loads(done.stdout)["token_ids"] == plain.generate(prompt, max_new_tokens=3)[0, -3:].tolist()

    (home := tmp_path / "home").mkdir(0o555)
    command, environment = [tmp_path / "bin/python", "-c", TRAINING], {"PATH": "/nowhere", "HOME": str(home)}
    subprocess.run(command, cwd=home, env=environment, preexec_fn=without_privileges, check=True)
