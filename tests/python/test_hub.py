"""Downloads, and what becomes of a load when the Hub fails. The Hub is a mock on loopback."""

import json
import os
import resource
import signal

import peft
import pytest
import torch
from huggingface_hub import constants

import headrace
from headrace.loading.hub import Source
from support import quantized_models
from support.generating import byte_tokenizer
from support.mock_hub import DROP, STALL, TRICKLE, MockHub, files_of
from support.models import assert_agrees, transformers_model

NAME = "mill/wheel"
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two sharded checkpoints of one architecture: the files of each, and its logits."""
    model, inputs = transformers_model("llama")
    made = []
    for _ in range(2):
        model.save_pretrained(folder := tmp_path_factory.mktemp("version"), max_shard_size="180KB")
        made.append((files_of(folder), model(**inputs).logits.detach()))
        for parameter in model.parameters():
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    assert SHARD in made[0][0]
    return made


@pytest.fixture
def hub(versions, tmp_path, monkeypatch):
    hub = MockHub()
    hub.push(NAME, versions[0][0])
    hub.replace_real_hub(monkeypatch, tmp_path / "cache")
    yield hub
    hub.close()


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)


def assert_loads(version, **options):
    assert_agrees(headrace.load(NAME, **options)(**transformers_model("llama")[1]).logits, version[1])


def failing(fault, method, file):
    return lambda *request: fault if request == (method, file) else None


def test_only_what_is_needed_is_downloaded_and_only_once(hub, versions):
    unwanted = ["pytorch_model.bin", "model.fp16.safetensors", "tokenizer.json", "modeling_x.py", "onnx/config.json"]
    hub.push(NAME, versions[0][0] | dict.fromkeys(unwanted, b"{}"))
    assert_loads(versions[0])
    assert hub.downloaded() == set(versions[0][0])
    hub.requests.clear()
    assert_loads(versions[0])
    assert hub.requests == [("GET", "")]
    assert_loads(versions[0], local_files_only=True)
    assert hub.requests == [("GET", "")]


def test_a_revision_in_a_subfolder_is_found_again_offline_by_transformers_too(hub, versions, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    hub.push(NAME, {f"a/b/{name}": data for name, data in versions[1][0].items()}, "refs/pr/1")
    options = {"revision": "refs/pr/1", "subfolder": "a/b"}
    assert_loads(versions[1], cache_dir="~/own", **options)
    assert_loads(versions[1], cache_dir="~/own", local_files_only=True, **options)
    model, inputs = transformers_model("llama")
    theirs = type(model).from_pretrained(NAME, cache_dir=tmp_path / "own", local_files_only=True, **options)
    assert_agrees(theirs(**inputs).logits, versions[1][1])


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize("fault", [STALL, TRICKLE, DROP, 401, 403, 429, 503])
def test_a_cached_model_loads_whatever_the_hub_does(fault, hub, versions):
    Source(NAME).folder()
    hub.fault = lambda *_: fault
    hub.requests.clear()
    with pytest.warns(UserWarning, match="from the cache"):
        assert_loads(versions[0])
    assert len(hub.requests) == 1


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize(
    ("fault", "method"),
    [(STALL, "HEAD"), (403, "HEAD"), (500, "GET"), pytest.param(STALL, "GET", marks=pytest.mark.exhaustive)],
)
def test_an_update_that_fails_leaves_the_old_snapshot_in_use(fault, method, hub, versions):
    Source(NAME).folder()
    hub.push(NAME, versions[1][0])
    hub.fault = failing(fault, method, SHARD)
    with pytest.warns(UserWarning, match="from the cache"):
        assert_loads(versions[0])
    assert_loads(versions[0], local_files_only=True)
    hub.fault = lambda *_: None
    assert_loads(versions[1])
    assert_loads(versions[1], local_files_only=True)


@pytest.mark.parametrize("fault", [429, 502, DROP])
@pytest.mark.parametrize("request_", [("GET", ""), ("HEAD", SHARD), ("GET", SHARD)])
def test_a_passing_fault_is_retried(fault, request_, hub, versions):
    faults = [fault] if fault == DROP else [fault, fault]
    hub.fault = lambda *request: faults.pop() if faults and request == request_ else None
    assert files_of(Source(NAME).folder()) == versions[0][0]
    assert not faults


@pytest.mark.parametrize(
    ("fault", "method", "file", "cause"),
    [
        (STALL, "GET", "", "no answer|timed out"),
        (STALL, "HEAD", SHARD, "no answer|timed out"),
        (429, "GET", "", "busy.*429"),
        (401, "GET", "", "hf auth login"),
        (403, "HEAD", SHARD, "refuses access.*403"),
        (403, "GET", SHARD, "refuses access.*403"),
        (500, "GET", SHARD, "failing.*500"),
    ],
)
def test_a_lasting_fault_is_the_error(fault, method, file, cause, hub, versions, request):
    if fault == STALL:
        request.getfixturevalue("short_timeouts")
    hub.fault = failing(fault, method, file)
    with pytest.raises(headrace.CheckpointError, match=cause):
        headrace.load(NAME)
    with pytest.raises(headrace.CheckpointError, match="downloads are turned off"):
        headrace.load(NAME, local_files_only=True)


def test_generate_fetches_the_tokenizer_of_the_loaded_commit_and_nothing_more(hub, versions, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    hub.push(NAME, versions[0][0] | files_of(tmp_path / "tokenizer"))
    model = headrace.load(NAME)
    hub.push(NAME, versions[1][0])
    before = set(hub.downloaded())
    assert len(headrace.generate(model, ["hi"], max_new_tokens=2)[0].token_ids) == 2
    assert set(hub.downloaded()) - before == set(files_of(tmp_path / "tokenizer"))


def test_a_full_disk_is_the_error(hub):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(headrace.CheckpointError, match=r"cache in .* cannot be written.*Free some space"):
            Source(NAME).folder()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_snapshot_that_lacks_a_shard_is_no_fallback(hub, versions):
    os.remove((Source(NAME).folder() / SHARD).resolve())
    with pytest.raises(headrace.CheckpointError, match=f"{SHARD}' has not been downloaded"):
        headrace.load(NAME, local_files_only=True)
    hub.fault = lambda *_: 503
    with pytest.raises(headrace.CheckpointError, match="503"):
        headrace.load(NAME)
    hub.fault = lambda *_: None
    assert_loads(versions[0])


def test_a_commit_during_the_download_does_not_mix_in(hub, versions):
    def push_meanwhile(method, file):
        if file == SHARD:
            hub.push(NAME, versions[1][0])

    hub.fault = push_meanwhile
    assert_loads(versions[0])
    assert_loads(versions[0], local_files_only=True)


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [("mill/other", None, "neither a folder nor"), (NAME, "v9", "no revision 'v9'"), ("caf\udce9", None, r"caf\\xe9")],
)
def test_a_wrong_name_is_named(name, revision, cause, hub):
    with pytest.raises(headrace.CheckpointError, match=cause):
        headrace.load(name, revision=revision)


def with_config(files, **entries):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | entries).encode()}


@pytest.mark.parametrize("place", ["config.json", "quantize_config.json", "hf_quant_config.json"])
def test_a_layout_that_is_not_read_is_refused_before_its_weights_are_downloaded(place, hub, versions):
    declaration = {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}
    files = {"config.json": versions[0][0]["config.json"], "model.safetensors": b"codes"}
    if place == "config.json":
        files = with_config(files, quantization_config=declaration)
    else:
        files[place] = json.dumps(
            {"quantization": {"quant_algo": "W4A8_AWQ"}} if "hf" in place else declaration
        ).encode()
    hub.push(NAME, files)
    with pytest.raises(headrace.CheckpointError, match="quantized"):
        headrace.load(NAME)
    assert "model.safetensors" not in hub.downloaded()


def test_a_quantized_model_is_downloaded_with_the_file_that_declares_it(hub, tmp_path):
    plain = quantized_models.checkpoint("llama gptq", tmp_path / "gptq")
    files = files_of(tmp_path / "gptq")
    declaration = json.loads(files["config.json"])["quantization_config"]
    hub.push(
        NAME, with_config(files, quantization_config=None) | {"quantize_config.json": json.dumps(declaration).encode()}
    )
    quantized_models.assert_same_logits(headrace.load(NAME, exact=True), plain)
    assert "quantize_config.json" in hub.downloaded()


def test_the_weights_that_the_configuration_names_are_the_ones_downloaded(hub, versions):
    files = with_config(versions[1][0], transformers_weights="own.safetensors.index.json")
    files["own.safetensors.index.json"] = files.pop("model.safetensors.index.json")
    hub.push(NAME, files | {"model.safetensors": b"other weights"})
    assert_loads(versions[1])
    assert_loads(versions[1], local_files_only=True)
    assert hub.downloaded() == set(files)


@pytest.mark.parametrize(
    ("base", "wanted", "unwanted"),
    [
        (False, ["adapter_config.json", "adapter_model.safetensors"], ["adapter_model.bin", "training_args.bin"]),
        (False, ["adapter_config.json", "adapter_model.bin", "config.json"], ["training_args.bin"]),
        (True, ["adapter_config.json", "adapter_model.safetensors"], ["consolidated.safetensors"]),
    ],
)
def test_an_adapter_is_downloaded(base, wanted, unwanted, hub, versions):
    files = (versions[0][0] if base else {}) | dict.fromkeys(wanted, b"{}")
    hub.push(NAME, files | dict.fromkeys(unwanted, b"{}"))
    assert files_of(Source(NAME).folder()) == files
    assert files_of(Source(NAME, local_files_only=True).folder()) == files


def test_a_model_whose_adapter_cannot_be_fetched_is_not_loaded_without_it(hub, versions):
    hub.push(NAME, versions[0][0] | {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"})
    folder = Source(NAME).folder()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        os.remove(folder / name)
    hub.fault = failing(403, "HEAD", "adapter_config.json")
    with pytest.raises(headrace.CheckpointError, match="403"):
        headrace.load(NAME)


def test_extra_files_of_the_configurations_class_are_downloaded(hub, versions, monkeypatch):
    monkeypatch.setattr(
        "transformers.LlamaConfig.extra_files", ("gate.safetensors", "absent.safetensors"), raising=False
    )
    hub.push(NAME, versions[0][0] | dict.fromkeys(["gate.safetensors", "consolidated.safetensors"], b"weights"))
    assert set(files_of(Source(NAME).folder())) == {*versions[0][0], "gate.safetensors"}


def test_code_and_tokenizers_are_downloaded_when_they_are_asked_for(hub, versions):
    code = ["modeling_x.py", "custom_generate/generate.py", "custom_generate/requirements.txt"]
    words = ["tekken.json", "emoji.json", "target_vocab.json", "bpe.codes", "dict.txt", "source.spm", "tokenizer.json"]
    words.append("additional_chat_templates/tools.jinja")
    hub.push(NAME, versions[0][0] | dict.fromkeys([*code, *words, "README.md", "examples/demo.py"], b"{}"))
    assert set(files_of(Source(NAME, trust_remote_code=True).folder())) == {*versions[0][0], *code}
    # The cache has no tokenizer yet, so it is no reason to give up early.
    faults = [429]
    hub.fault = lambda *_: faults.pop() if faults else None
    assert set(files_of(Source(NAME, with_tokenizer=True).folder())) == {*versions[0][0], *code, *words}


@pytest.mark.parametrize(("other", "cause"), [("model_index.json", "pipeline"), ("README.md", "no config.json")])
def test_weights_that_no_model_can_be_built_for_are_not_downloaded(other, cause, hub):
    hub.push(NAME, {other: b"{}", "all-in-one.safetensors": b"weights"})
    with pytest.raises(headrace.CheckpointError, match=cause):
        headrace.load(NAME)
    assert hub.downloaded() <= {other} - {"README.md"}


def test_an_adapter_is_found_by_name_and_brings_its_base(hub, versions, tmp_path):
    model, inputs = transformers_model("llama")
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tuned.peft_config["default"].base_model_name_or_path = NAME
    tuned.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    expected = tuned(**inputs).logits
    assert (expected - versions[0][1]).norm() > 0.05 * expected.norm()
    hub.push("mill/vane", files_of(tmp_path / "tuned") | {"config.json": versions[0][0]["config.json"]})
    for offline in (False, True):
        for options in ({"source": "mill/vane"}, {"source": NAME, "adapter": "mill/vane"}):
            assert_agrees(headrace.load(**options, local_files_only=offline)(**inputs).logits, expected)


def test_the_voices_and_the_declarations_of_a_model_are_downloaded(hub, versions):
    wanted = {"spk_dict.pt": b"voices", "quanto_qmap.json": b"{}"}
    hub.push(NAME, versions[0][0] | wanted)
    assert files_of(Source(NAME).folder()).items() >= wanted.items()
