"""`plan`, `inspect` and `convert` on Hub names, pipelines and GGUF files, and what `plan` and `doctor` report."""

import json
import os
import shutil

import diffusers
import pytest
import torch
import transformers as tf

from support import gguf_families, quantized_models
from support.mock_hub import MockHub, files_of
from support.models import assert_agrees, run_program, transformers_model
from support.pipelines import image_of, stable_diffusion

NAME = "owner/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Commands that the test runs use it, with a cache and a temporary folder of their own."""
    server, temporary = MockHub(), tmp_path / "temporary"
    temporary.mkdir()
    for name, value in {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": tmp_path / "cache", "TMPDIR": temporary}.items():
        monkeypatch.setenv(name, str(value))
    for name, value in {"NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}.items():
        monkeypatch.setenv(name, value)
    yield server
    server.close()
    assert not list(temporary.glob("headrace-*"))


def report(*words):
    done = run_program(*words, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def same_plan(a, b):
    return all(a[key] == b[key] for key in ("tensors", "total_bytes", "kv_cache_bytes", "bytes_read_per_token"))


def test_a_hub_name_costs_its_headers_until_it_is_converted(hub, tmp_path, monkeypatch):
    plain, inputs = transformers_model("llama", 6)
    plain.save_pretrained(folder := tmp_path / "local", max_shard_size="300KB")
    files = files_of(folder) | {"tokenizer.json": b"{}"}
    hub.push(NAME, files | {"README.md": b"Read me", "pytorch_model.bin": b"another copy"}, "release")
    hub.push(NAME, {"README.md": b"moved"})
    options = ["--budget", "25%", "--io", "direct"]
    remote = report("plan", NAME, "--revision", "release", *options)
    assert same_plan(remote, report("plan", folder, *options))
    assert (remote["download_bytes"], remote["tokens_per_second"] > 0) == (sum(map(len, files.values())), True)
    headers = {name: 8 + int.from_bytes(data[:8], "little") for name, data in files.items() if name.endswith("tensors")}
    assert {name: hub.sent[name] for name in headers} == {name: max(size, 256) for name, size in headers.items()}
    assert "downloads no weights" in run_program("inspect", NAME, "--revision", "release", "--check").stderr

    run_program("convert", NAME, "out", "--revision", "release", cwd=tmp_path, check=True)
    assert_agrees(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**inputs).logits, plain(**inputs).logits, 0)
    assert (hub.downloaded(), (tmp_path / "out/tokenizer.json").read_text()) == (set(files), "{}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (
        report("inspect", NAME, "--revision", "release", "--check")["tensors"]
        == report("inspect", folder, "--check")["tensors"]
    )


@pytest.mark.parametrize("knows_ranges", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_split_gguf_file_in_a_repository(knows_ranges, hub, tmp_path):
    (folder := tmp_path / "local/Q4").mkdir(parents=True)
    first = gguf_families.make("mixtral", folder, parts=2)[0]
    files, name, hub.knows_ranges = files_of(folder.parent), f"Q4/{first.name}", knows_ranges
    hub.push(NAME, files | {"other.gguf": b""})
    assert run_program("plan", NAME).stderr.endswith(f"--gguf-file: {name}, other.gguf.\n")
    remote = report("plan", NAME, "--gguf-file", name, "--budget", "50%")
    assert same_plan(remote, report("plan", folder.parent, "--gguf-file", name, "--budget", "50%"))
    assert remote["download_lacking_bytes"] == sum(map(len, files.values()))
    assert not knows_ranges or max(hub.sent.values()) <= 65536 < min(map(len, files.values())) / 10


def test_a_quantized_checkpoint_is_planned_from_its_small_tensors(hub, tmp_path):
    (folder := tmp_path / "local").mkdir()
    quantized_models.checkpoint("mixtral gptq", folder)
    hub.push(NAME, files_of(folder))
    remote = report("plan", NAME, "--budget", "50%")
    assert same_plan(remote, report("plan", folder, "--budget", "50%"))
    assert 0 < sum(hub.sent.values()) < remote["total_bytes"] / 4


def test_a_pipeline_is_inspected_planned_and_converted(hub, tmp_path):
    (pipeline := stable_diffusion()).save_pretrained(folder := tmp_path / "local")
    models = {name: each for name, each in pipeline.components.items() if isinstance(each, torch.nn.Module)}
    sizes = {name: sum(x.nbytes for x in model.state_dict().values()) for name, model in models.items()}
    assert {name: each["total_bytes"] for name, each in report("inspect", folder)["components"].items()} == sizes
    hub.push(NAME, files_of(folder) | {"all-in-one.safetensors": b"not needed"})
    plan = report("plan", NAME, "--budget", "25%")
    assert (plan["total_bytes"], plan["tokens_per_second"]) == (sum(sizes.values()), None)
    assert (plan["download_bytes"], plan["tensors"][0]["name"].split(".")[0]) == (
        sum(map(len, files_of(folder).values())),
        "text_encoder",
    )
    run_program("convert", NAME, tmp_path / "out", "--storage-dtype", "fp16", "--variant", "fp16", check=True)
    narrow = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", variant="fp16", dtype=torch.float32)
    assert_agrees(image_of(narrow), image_of(pipeline), 1e-2)
    assert report("inspect", tmp_path / "out", "--variant", "fp16")["total_bytes"] < 0.55 * sum(sizes.values())
    assert "weights of the variant 'fp61'" in run_program("inspect", folder, "--variant", "fp61").stderr
    shutil.rmtree(folder / "vae")
    assert "lacks the folder 'vae'" in run_program("plan", folder).stderr


def test_failures_of_the_hub_get_one_line(hub):
    assert "'owner/typo' does not exist on this machine. It cannot be" in run_program("inspect", "owner/typo").stderr
    hub.push(NAME, {"model.safetensors": b"x" * 1000})
    hub.fault = lambda method, file: 403 if method == "GET" and file else None
    done = run_program("plan", NAME)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines()), "HTTP 403" in done.stderr) == (1, "", 1, True)


_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 300,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "pad_token_id": 0}
CONFIGS = {
    "gpt2": tf.GPT2Config(n_embd=64, n_layer=3, n_head=4, vocab_size=300),
    "llama": tf.LlamaConfig(head_dim=32, **_GROUPED),
    "mistral": tf.MistralConfig(sliding_window=16, **_GROUPED),
    "gemma2": tf.Gemma2Config(sliding_window=16, head_dim=8, **_GROUPED),
    "qwen2": tf.Qwen2Config(**_GROUPED),
    "lfm2": tf.Lfm2Config(full_attn_idxs=[1], **_GROUPED),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_kv_cache_is_as_large_as_the_models_own(name, tmp_path):
    (model := tf.AutoModelForCausalLM.from_config(CONFIGS[name])).save_pretrained(tmp_path)
    layers = model(torch.ones(1, 50, dtype=torch.int64), use_cache=True).past_key_values.layers
    # transformers keeps one token fewer than a window, since it gets the newest with each call.
    held = [(x.keys.shape[2] + x.is_sliding) * 2 * x.keys[0, :, 0].nbytes for x in layers if hasattr(x, "keys")]
    assert report("plan", tmp_path, "--context", 50)["kv_cache_bytes"] == sum(held)


def test_a_mixtures_reads_are_those_of_its_routed_experts(tmp_path):
    torch.manual_seed(0)
    sizes = _GROUPED | {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 16, "num_experts_per_tok": 2}
    tf.GraniteMoeForCausalLM(tf.GraniteMoeConfig(**sizes)).save_pretrained(tmp_path)
    plan = report("plan", tmp_path, "--budget", "20MB", "--io", "direct")
    shapes = {each["name"]: each["shape"] for each in report("inspect", tmp_path)["tensors"]}
    streamed = {
        each["name"]: each["bytes"] - each["resident_bytes"] for each in plan["tensors"] if "embed" not in each["name"]
    }
    assert plan["bytes_read_per_token"] == sum(
        size / (8 if len(shapes[name]) == 3 else 1) for name, size in streamed.items()
    )
    assert plan["bytes_read_per_token"] < plan["bytes_read_per_pass"] / 4
    text = run_program("plan", tmp_path, "--budget", "20MB", "--io", "direct").stdout
    assert all(part in text for part in ("with 2 of 16 experts", "KV cache", "Tokens a second", "The limit is"))
    assert "would be killed" in report("plan", tmp_path, "--budget", "900TB")["warnings"][0]
    assert "needs up to 8.39 MB of disk" in report("plan", tmp_path, "--budget", "2MB")["warnings"][0]
    assert "limit is 2,048 tokens" in run_program("plan", tmp_path, "--context", 4000).stderr


def test_the_advised_four_bit_file_is_as_large_as_the_one_that_convert_writes(tmp_path):
    config = tf.LlamaConfig(
        vocab_size=8000, hidden_size=576, intermediate_size=1536, num_hidden_layers=2, num_attention_heads=9
    )
    tf.LlamaForCausalLM(config).save_pretrained(tmp_path / "wide")
    run_program("convert", tmp_path / "wide", tmp_path / "narrow", "--storage-dtype", "int4")
    advice = report("plan", tmp_path / "wide", "--budget", "1MB", "--io", "direct")["advice"]
    size = report("inspect", tmp_path / "narrow")["total_bytes"]
    assert f"about {size / 1e6:.1f} MB" in next(each["text"] for each in advice if each["change"] == "4-bit")


def test_the_doctor_measures_a_folder_and_leaves_nothing_in_it(tmp_path):
    host = report("doctor", tmp_path)["host"]
    assert host["findings"].keys() == {
        "instruction_set",
        "cores",
        "free_memory",
        "huge_pages",
        "file_system",
        "direct_io",
    }
    rates = [host["disk_bytes_per_second"], host["memory_bytes_per_second"], *host["kernel_bytes_per_second"].values()]
    assert all(1e5 < rate < 1e13 for rate in rates)
    assert (host["folder"], os.listdir(tmp_path)) == (str(tmp_path), [])


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [("{", "{,", "is not a JSON object"), ('heads": 4', 'heads": "4"', "No KV cache"), ("{", '{"x": NaN,', None)],
)
def test_a_configuration_that_gives_no_forecast_is_named(old, new, warning, tmp_path):
    transformers_model("llama")[0].save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace(old, new))
    warnings = report("plan", tmp_path, "--budget", "100MB")["warnings"]
    assert [warning in each for each in warnings] == ([True] if warning else [])
