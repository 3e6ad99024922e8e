"""Streaming to an accelerator. test_devices.py runs this on stand-in devices, and `make test-gpu` on a real one."""

import copy
import gc
import warnings
import weakref

import peft
import pytest
import torch
from torch import nn

import headrace
from headrace.compat import accelerate
from headrace.compat.accelerate import hooks
from support.accelerator import DEVICE, needs_accelerator, stand_in
from support.generating import assert_generates_as, clocks, random_prompts, rows_of_passes
from support.models import assert_agrees, mlp, streamed_twin, tokens, transformers_model

pytestmark = needs_accelerator
X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))


def assert_within_both_budgets(model, budget, host_budget):
    """Each store is one block of its budget's size, so it is enough that both have that size and were used."""
    stats = headrace.stats(model)
    assert (stats.budget_bytes, stats.host_budget_bytes) == (budget, host_budget)
    assert min(stats.peak_bytes, stats.host_peak_bytes) > 0


@pytest.mark.skipif(stand_in is None, reason="pinning cannot be made to fail on a real device")
def test_pinning_that_fails_is_said_once(monkeypatch):
    monkeypatch.setattr(stand_in.pinning, "is_failing", True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            headrace.stream(mlp(), budget="128KB")(X.to(DEVICE))
    assert sum("cannot be pinned" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral", "t5", "resnet"])
def test_placement_values_and_both_budgets(kind, tmp_path):
    plain, inputs = transformers_model(kind)
    plain.save_pretrained(tmp_path)
    model = headrace.load(tmp_path, budget="150KB", host_budget="100KB", io="direct")
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {DEVICE}
    for _ in range(2):
        with torch.no_grad():
            logits = model(**{name: value.to(DEVICE) for name, value in inputs.items()}).logits
        assert logits.device == DEVICE
        assert_agrees(logits.cpu(), plain(**inputs).logits, 2e-3)
    assert_within_both_budgets(model, 150_000, 100_000)
    assert headrace.stats(model).bytes_written == 0


def test_generate_with_a_batch_and_with_a_draft(tmp_path):
    plain, _ = transformers_model("llama")
    plain.save_pretrained(tmp_path)
    model = headrace.load(tmp_path, budget="1MB", device=DEVICE.type)
    assert_generates_as(plain, model, random_prompts(9, 4), 4, tolerance=2e-3)
    with clocks(), rows_of_passes(model) as rows:
        assert_generates_as(plain, model, random_prompts(6), 10, tolerance=2e-3, draft=tmp_path)
    assert len(rows) < 7


def test_generation(tmp_path):
    plain, _ = transformers_model("llama")
    plain.save_pretrained(tmp_path)
    model = headrace.load(tmp_path, budget="25%", device=DEVICE.type)
    options = {"max_new_tokens": 6, "do_sample": False}
    assert (
        model.generate(tokens(1).to(DEVICE), **options).cpu().tolist() == plain.generate(tokens(1), **options).tolist()
    )


def test_the_dtype_is_the_checkpoints_unless_it_is_the_cpu(tmp_path):
    plain, _ = transformers_model("llama")
    plain.bfloat16().save_pretrained(tmp_path)
    assert (headrace.load(tmp_path).dtype, headrace.load(tmp_path, device="cpu").dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    assert headrace.stream(mlp().half())[0][0].weight.dtype == torch.float16
    assert headrace.load(tmp_path, storage_dtype="fp8").dtype == torch.bfloat16
    plain.config.dtype = torch.float16
    plain.config.save_pretrained(tmp_path)
    assert headrace.load(tmp_path).dtype == torch.float16


@pytest.mark.parametrize(("storage", "row_bytes"), [("bf16", 256), ("fp8", 132)])
def test_weights_cross_narrow_and_only_those_that_are_not_resident(storage, row_bytes):
    model = headrace.stream(mlp(depth=16), budget="128KB", dtype="fp32", storage_dtype=storage)
    plain = mlp(depth=16)
    plain.load_state_dict(headrace.stream(mlp(depth=16), storage_dtype=storage, device="cpu").state_dict())
    for _ in range(2):
        before = headrace.stats(model)
        with torch.inference_mode():
            assert_agrees(model(X.to(DEVICE)).cpu(), plain(X))
    after = headrace.stats(model)
    total = 16 * 128 * row_bytes
    assert total - 128_000 < after.bytes_copied - before.bytes_copied < total - 64_000
    assert after.prefetch_misses - before.prefetch_misses <= 1


def test_models_share_a_budget_on_the_device_and_it_goes_to_the_one_in_use():
    shared, plain = headrace.Budget("400KB"), mlp(depth=4)
    models = [headrace.stream(copy.deepcopy(plain), budget=shared) for _ in range(2)]
    for model in (*models, models[0]):
        for _ in range(5):
            before = headrace.stats(shared).bytes_copied
            assert_agrees(model(X.to(DEVICE)).cpu(), plain(X))
        assert headrace.stats(shared).bytes_copied == before
    assert 0 < headrace.stats(shared).peak_bytes <= headrace.stats(models[1]).budget_bytes == 400_000


def test_a_budgets_device_memory_is_freed_with_its_last_model():
    shared = headrace.Budget("400KB")
    models = [headrace.stream(mlp(), budget=shared) for _ in range(2)]
    for model in models:
        model(X.to(DEVICE))
    block = weakref.ref(models[0][0][0].weight._cell.pipeline._memory._memory)
    del model
    for is_left in (True, False):
        models.pop()
        gc.collect()
        assert (block() is not None) == is_left
    assert_agrees(headrace.stream(mlp(), budget=shared)(X.to(DEVICE)).cpu(), mlp()(X))


def test_backward_edits_and_saving(tmp_path):
    plain, model = streamed_twin(lambda: mlp(depth=6), tmp_path, budget="200KB", host_budget="100KB")
    for each, x in ((plain, X), (model, X.to(DEVICE))):
        optimizer = torch.optim.Adam(each.parameters(), 0.01, eps=1e-4)
        for _ in range(2):
            each(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        each[0][0].weight.data.t()[:3].zero_()
    assert_agrees(copy.deepcopy(model)(X.to(DEVICE)).cpu(), plain(X))
    assert_within_both_budgets(model, 200_000, 100_000)
    headrace.save(model, tmp_path / "saved")
    torch.testing.assert_close(
        headrace.load_state_dict(tmp_path / "saved"), dict(plain.state_dict()), rtol=0, atol=1e-4
    )


def test_lora(tmp_path):
    plain, _ = transformers_model("llama")
    plain.save_pretrained(tmp_path)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    plain, model = (peft.get_peft_model(each, config) for each in (plain, headrace.load(tmp_path, budget="150KB")))
    model.load_state_dict({k: v for k, v in plain.state_dict().items() if "lora" in k}, strict=False)
    for each, ids in ((plain, tokens()), (model, tokens().to(DEVICE))):
        each(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        if theirs.requires_grad:
            assert_agrees(ours.grad.cpu(), theirs.grad, 1e-3)
    assert_agrees(model.merge_and_unload()(tokens().to(DEVICE)).logits.cpu(), plain(tokens()).logits, 1e-3)


def test_the_compatible_hooks_use_the_pipeline(tmp_path):
    count = torch.get_device_module(DEVICE.type).device_count()
    places = {"0": 0, "1": "cpu", "2": count - 1, "3": "disk"}
    for model in (accelerate.cpu_offload(mlp(), 0), accelerate.dispatch_model(mlp(), places, offload_dir=tmp_path)):
        with torch.no_grad():
            assert_agrees(model(X), mlp()(X))
            copied = headrace.stats(model).bytes_copied
            assert_agrees(model(X), mlp()(X))
        assert headrace.stats(model).bytes_copied == copied > 0


def test_each_device_of_a_map_has_its_own_pipeline():
    if torch.get_device_module(DEVICE.type).device_count() < 2:
        pytest.skip("this machine has one device")
    model = mlp()
    for index, block in enumerate(model):
        hooks.attach_align_device_hook(block, index // 2, offload=True)
    assert model(X).device.index == 1
    assert_agrees(model(X).cpu(), mlp()(X))
    assert [headrace.stats(block).bytes_copied > 0 for block in model] == [True] * 4


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(ValueError, match=f"no device '{DEVICE.type}:99'"):
        headrace.stream(mlp(), device=99)
    with pytest.raises(headrace.BudgetError, match=r"'weight'.*smallest budget"):
        headrace.stream(nn.LayerNorm(40_000), budget="100KB")
    model = headrace.stream(mlp(), budget="128KB")
    with pytest.raises(ValueError, match=r"'0\.0\.weight' computes on .* cannot take values on cpu"):
        model[0][0].weight.data = torch.eye(128)
    assert_agrees(model.to(DEVICE)(X.to(DEVICE)).cpu(), mlp()(X))


def test_compiled_regions(tmp_path):
    if stand_in:
        pytest.skip("the compiler cannot trace stand-in tensors")
    plain, model = streamed_twin(mlp, tmp_path)
    compiled = headrace.compile_regions(model)
    with torch.no_grad():  # Or the first block, whose input takes no gradient, would have a graph of its own.
        assert_agrees(compiled(X.to(DEVICE)).cpu(), plain(X), 2e-3)
    assert [(each.graphs, each.breaks) for each in headrace.compile_report(compiled)] == [(1, [])]


def test_the_devices_allocator_agrees_with_the_budget(tmp_path):
    x = X.repeat(1, 16).to(DEVICE)
    x @ x.T  # The BLAS takes its workspace.
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    plain, model = streamed_twin(lambda: mlp(2048, 16), tmp_path, budget="64MB")
    with torch.no_grad():
        results = [model(x) for _ in range(3 if stand_in else 20)]
    assert torch.accelerator.max_memory_allocated() - before < 64e6 + 8e6
    for result in results:
        assert_agrees(result.cpu(), plain(x.cpu()), 2e-3)


@pytest.mark.parametrize("family", ["llama-biases", "gpt2", "gpt-oss", "qwen3moe"])
def test_a_gguf_file_is_read_in_place_and_decoded_there(family, tmp_path):
    pytest.importorskip("gguf")
    from support.gguf_families import inputs, make

    path, plain = make(family, tmp_path)
    model, ids = headrace.load(path, budget="5MB", host_budget="600KB", dtype="float32"), inputs(plain, 6)["input_ids"]
    with torch.no_grad():
        assert_agrees(model(ids.to(DEVICE)).logits.cpu(), plain(ids).logits, 2e-3)
    assert headrace.stats(model).bytes_written == 0
