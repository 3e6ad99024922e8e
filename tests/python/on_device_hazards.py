"""What goes wrong only on a GPU. test_stand_in.py runs this on stand-in devices, and `make test-gpu` on a real one."""

import copy
import gc
import json
import warnings

import pytest
import tokenizers
import torch
import transformers
from torch import nn

import headrace
from headrace.compat import accelerate
from headrace.compat.accelerate import hooks
from support.accelerator import DEVICE, needs_accelerator
from support.models import assert_agrees, mlp, streamed_twin, tokens, transformers_model

pytestmark = needs_accelerator
MIB = 1 << 20


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def peak_bytes_of(work):
    """How much more of the device's memory is allocated at most while `work` runs, and its result."""
    for dtype in (torch.float32, torch.bfloat16):  # The BLAS takes its workspaces.
        square = torch.ones(64, 64, dtype=dtype, device=DEVICE)
        nn.functional.linear(square @ square, square, square[0])
    gc.collect()
    torch.accelerator.reset_peak_memory_stats(DEVICE)
    before = torch.accelerator.memory_allocated(DEVICE)
    result = work()
    return torch.accelerator.max_memory_allocated(DEVICE) - before, result


def test_decoding_uses_the_experts_that_are_on_the_device(tmp_path):
    plain, _ = transformers_model("mixtral")
    plain.save_pretrained(tmp_path)
    model = headrace.load(tmp_path, budget="8MB", host_budget="128KB", io="direct")
    options, expert_bytes = {"max_new_tokens": 5, "do_sample": False}, 3 * 64 * 128 * 4
    for _ in range(2):
        before = headrace.stats(model).bytes_read
        assert model.generate(tokens(1).to(DEVICE), **options).tolist() == plain.generate(tokens(1), **options).tolist()
    # Only a few rows of the embedding may come from the file.
    assert headrace.stats(model).bytes_read - before < expert_bytes


def test_each_rank_loads_onto_its_own_device(monkeypatch):
    if torch.accelerator.device_count() < 2:
        pytest.skip("this machine has one device")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with torch.accelerator.device_index(0):
        assert headrace.stream(mlp(), budget="128KB")[0][0].weight.device.index == 1
        assert headrace.stream(mlp(), budget="128KB", device=0)[0][0].weight.device.index == 0


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_run_and_learn(kind, tmp_path):
    plain, model = streamed_twin(lambda: kind(24, 32, 2, bidirectional=True), tmp_path)
    x = random(3, 2, 24)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        for each, inputs in ((plain, x), (model, x.to(DEVICE))):
            each.flatten_parameters()
            each(nn.utils.rnn.pack_padded_sequence(inputs, [3, 2]))[0].data.square().sum().backward()
        with torch.inference_mode():
            assert_agrees(model(x.to(DEVICE))[0].cpu(), plain(x)[0], 1e-3)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_agrees(ours.grad.cpu(), theirs.grad, 1e-3)
    assert torch.backends.cudnn.enabled


def test_recurrent_layers_stay_within_a_budget_that_is_smaller_than_they_are(tmp_path):
    plain, model = streamed_twin(lambda: nn.LSTM(512, 512, 2), tmp_path, budget="8MiB")
    x = random(2, 1, 512)
    with torch.no_grad():
        peak_bytes, (output, _) = peak_bytes_of(lambda: model(x.to(DEVICE)))
        assert_agrees(output.cpu(), plain(x)[0], 1e-3)
    assert peak_bytes < MIB


def test_recurrent_layers_run_under_the_compatible_hooks():
    plain, x = nn.GRU(24, 32), random(3, 2, 24)
    with torch.no_grad():
        assert_agrees(accelerate.cpu_offload(copy.deepcopy(plain), 0)(x)[0], plain(x)[0], 1e-3)


def large_layer():
    return nn.Linear(4000, 6000, bias=False)


def test_copies_that_finish_late_leave_room_in_the_host_budget():
    plain, x = large_layer(), random(1, 4000)
    model = headrace.stream(copy.deepcopy(plain), budget="32MiB", host_budget="72MiB")
    assert_agrees(model(x.to(DEVICE)).cpu(), plain(x), 1e-3)


@pytest.fixture
def pinned_budget(tmp_path):
    """A host budget, and a model that has had it pinned in ranges of 64 MiB. At this size a tile crosses an edge."""
    shared = headrace.Budget("142MiB")
    _, model = streamed_twin(large_layer, tmp_path, budget="32MiB", host_budget=shared)
    model(torch.ones(1, 4000, device=DEVICE)).cpu()
    return shared, model


def test_edits_with_a_devices_values_reach_panels_in_any_pinned_range(pinned_budget):
    weight, expected = pinned_budget[1].weight.data, random(6000, 4000)
    weight.zero_()[1:].copy_(expected[1:].to(DEVICE))
    weight[:1].normal_().copy_(expected[:1].to(DEVICE))
    assert torch.equal(weight.cpu(), expected)


def test_a_host_model_that_shares_a_pinned_budget_trades_values_with_the_device(pinned_budget):
    plain = large_layer()
    weight = headrace.stream(copy.deepcopy(plain), budget=pinned_budget[0], device="cpu").weight.data
    values = torch.empty(6000, 4000, device=DEVICE).copy_(weight)
    assert torch.equal(values.cpu(), plain.weight)
    weight[1:].copy_(values[:-1])
    assert torch.equal(weight[1:].clone(), plain.weight[:-1])


def test_fused_adam_resumes(tmp_path):
    def start():
        model = mlp(depth=2).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, fused=True)
        config = {"gradient_clipping": 0, "zero_optimization": {"stage": 1}}
        return headrace.initialize(model=model, optimizer=optimizer, config=config)[0]

    x, plain = random(3, 128), mlp(depth=2)
    reference = torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-4)
    try:
        for step in range(2):
            engine = start()
            if step:
                engine.load_checkpoint(tmp_path)
            engine.backward(engine(x.to(DEVICE)).square().mean())
            engine.step()
            engine.save_checkpoint(tmp_path)
            reference.zero_grad()
            plain(x).square().mean().backward()
            reference.step()
        assert_agrees(engine.module[0][0].weight.cpu(), plain[0][0].weight, 1e-3)
    finally:
        torch.distributed.destroy_process_group()


def test_the_compatible_hooks_take_no_more_than_accelerate_reserves():
    """That is the largest layer, in its own dtype."""
    plain, x = mlp(2048, 4).bfloat16(), random(2, 2048).bfloat16()
    model = accelerate.dispatch_model(copy.deepcopy(plain), {"0": 0, "1": "cpu", "2": "cpu", "3": "cpu"})
    with torch.no_grad():
        peak_bytes, output = peak_bytes_of(lambda: model(x))
        assert_agrees(output, plain(x), 2e-2)
    assert peak_bytes < plain[1][0].weight.nbytes + 2 * MIB


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv1d(4096, 512, 1), (1, 4096, 2)),
        (lambda: nn.Conv1d(1 << 18, 3, 1), (1, 1 << 18, 2)),
        (lambda: nn.Linear(1 << 20, 1), (8, 1 << 20)),
    ],
)
def test_the_compatible_hooks_have_room_for_whole_weights_and_long_rows_even_after_a_cast(build, shape):
    torch.manual_seed(0)
    plain, x = build().bfloat16(), random(*shape)
    model = copy.deepcopy(plain)
    hooks.attach_align_device_hook(model, 0, offload=True)
    with torch.no_grad():
        expected = plain.float()(x)
        assert_agrees(model(x.bfloat16()).float().cpu(), expected, 2e-2)
        assert_agrees(model.float()(x).cpu(), expected, 2e-3)


def test_a_table_on_the_device_learns_from_indices_on_the_host(tmp_path):
    plain, model = streamed_twin(lambda: nn.Embedding(300, 16), tmp_path)
    for table in (plain, model):
        (table(tokens()).square().sum() + table.weight.index_select(0, tokens()[0]).sum()).backward()
    assert_agrees(model.weight.grad.cpu(), plain.weight.grad)


def test_a_pipeline_runs_a_host_model_when_it_is_told_the_device(tmp_path):
    plain, _ = transformers_model("llama", 1)
    plain.save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(300)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model, options = headrace.load(tmp_path, device="cpu"), {"max_new_tokens": 3, "do_sample": False}
    generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=model.device)
    expected = plain.generate(torch.tensor([[7]]), **options)[0].tolist()
    assert generate("w7", return_tensors=True, **options)[0]["generated_token_ids"] == expected
    generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)
    assert (model.device, headrace.stats(model).host_budget_bytes > 0) == (DEVICE, True)
    assert generate("w7", return_tensors=True, **options)[0]["generated_token_ids"] == expected


def test_a_static_cache_compiles_only_when_asked_and_saving_keeps_the_checkpoints_settings(tmp_path, monkeypatch):
    plain, _ = transformers_model("llama", 1)
    plain.save_pretrained(tmp_path)
    model, compiled = headrace.load(tmp_path, budget="150KB"), []
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    assert model.generate(tokens(1).to(DEVICE), **options).tolist() == plain.generate(tokens(1), **options).tolist()
    assert not compiled
    model.generate(tokens(1).to(DEVICE), disable_compile=False, **options)
    assert compiled
    model.save_pretrained(tmp_path / "saved")
    assert "disable_compile" not in json.loads((tmp_path / "saved" / "generation_config.json").read_text())


@pytest.mark.parametrize("kind", ["gpt2", "resnet"])
def test_autocast_in_both_directions(kind, tmp_path):
    plain, inputs = transformers_model(kind, 1)
    plain.save_pretrained(tmp_path)
    model, results = headrace.load(tmp_path, budget="300KB"), []
    for each in (plain.to(DEVICE), model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            logits = each(**{name: value.to(DEVICE) for name, value in inputs.items()}).logits
        logits.float().square().sum().backward()
        results.append((logits, torch.cat([parameter.grad.flatten() for parameter in each.parameters()])))
    for expected, actual in zip(*results, strict=True):
        assert_agrees(actual, expected, 5e-2)
