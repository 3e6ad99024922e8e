"""Each way that an operation takes on an accelerator. It runs wherever on_device.py does."""

import copy
import gc
import json
import os
import sys
import traceback
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from torch import nn

import headrace
from headrace.commands.doctor import doctor
from headrace.commands.entry import Arguments
from headrace.streaming import device_product, first_use
from headrace.streaming.pipeline import Pipeline
from support.accelerator import DEVICE, needs_accelerator, stand_in
from support.models import assert_agrees, mlp, own_functions_called, tokens, transformers_model

pytestmark = needs_accelerator


def peak_above(work):
    """The result, and the most that the device's allocator held beyond what it did before."""
    torch.accelerator.empty_cache()  # A cached block may be handed out, and counted, though it is too large.
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    return work(), torch.accelerator.max_memory_allocated() - before


def test_a_model_that_fits_runs_without_the_dispatcher_or_the_bus(tmp_path):
    plain, _ = transformers_model("llama")
    plain.save_pretrained(tmp_path)
    model, ids = headrace.load(tmp_path, budget="1MB"), tokens().to(DEVICE)
    loaded = headrace.stats(model)
    with torch.no_grad():
        logits, entered = own_functions_called(lambda: model(ids).logits)
    assert_agrees(logits.cpu(), plain(tokens()).logits, 2e-3)
    assert not {"dispatch", "multiply", "with_leases"} & set(entered)
    assert headrace.stats(model).bytes_copied == loaded.bytes_copied


def test_a_streamed_weight_of_one_piece_needs_no_dispatcher_and_crosses_only_if_it_is_used():
    plain, x = mlp(depth=40), torch.randn(3, 128)
    model, there = headrace.stream(copy.deepcopy(plain), budget="1MB"), x.to(DEVICE)

    def copied_by(work):
        for _ in range(3):
            before = headrace.stats(model).bytes_copied
            work()
        return headrace.stats(model).bytes_copied - before

    with torch.no_grad():
        y, entered = own_functions_called(lambda: model(there))
        assert_agrees(y.cpu(), plain(x), 2e-3)
        assert not {"dispatch", "multiply", "with_leases"} & set(entered)
        once = copied_by(lambda: model(there))
        assert 0 < copied_by(lambda: [block[0].weight * block[0].weight for block in model]) < 1.2 * once
        assert copied_by(lambda: [nn.functional.linear(there[:0], block[0].weight) for block in model]) == 0


def test_a_resident_weight_shows_its_edits_and_survives_its_block_growing():
    shared, plain, x = headrace.Budget("8MB"), mlp(), torch.randn(3, 128)
    model = headrace.stream(mlp(), budget=shared)
    with torch.no_grad():
        assert_agrees(model(x.to(DEVICE)).cpu(), plain(x))
        for each in (plain, model):
            each[1][0].weight.mul_(-2)
        assert_agrees(model(x.to(DEVICE)).cpu(), plain(x))
        larger = headrace.stream(mlp(256, 8), budget=shared)
        for _ in range(3):
            assert_agrees(model(x.to(DEVICE)).cpu(), plain(x))
            assert_agrees(larger(x.repeat(1, 2).to(DEVICE)).cpu(), mlp(256, 8)(x.repeat(1, 2)))


@pytest.mark.parametrize("budget", ["25%", "400%"])
@pytest.mark.parametrize("index", [-1, 300])
def test_a_bad_index_is_refused_and_the_device_goes_on(budget, index):
    plain = nn.Embedding(300, 256)
    model = headrace.stream(copy.deepcopy(plain), budget=budget)
    with torch.no_grad():
        with pytest.raises(IndexError, match=str(index)):
            model(torch.tensor([3, index]).to(DEVICE))
        assert torch.equal(model(tokens(4, 100).to(DEVICE)).cpu(), plain(tokens(4, 100)))


def test_a_product_in_parts_allocates_its_output_once():
    plain, x = nn.Linear(64, 4096), torch.randn(2, 64, 64)
    model, there = headrace.stream(copy.deepcopy(plain), budget="800KB"), x.to(DEVICE)
    with torch.no_grad():
        model(there)
        y, taken = peak_above(lambda: model(there))
    assert_agrees(y.cpu(), plain(x), 2e-3)
    assert y.nbytes <= taken < 1.1 * y.nbytes


@pytest.mark.skipif(stand_in is not None, reason="only NVIDIA's products of 16 bits can give 32")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_partial_sums_are_not_rounded(dtype):
    """The first half's sums are too large for 16 bits to hold their last digit, and the second half cancels them."""
    plain = nn.Linear(64, 8192, bias=False, dtype=dtype)
    with torch.no_grad():
        plain.weight[:4096], plain.weight[4096:] = 64, -64
        plain.weight[0] += 1
    weight = headrace.stream(plain, budget="800KB").weight
    assert (torch.ones(3, 8192, dtype=dtype, device=DEVICE) @ weight).unique().tolist() == [1]


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("width", "rows"), [(128, 3), (128, 200), (126, 3)])
def test_scaled_weights_agree_with_the_hosts(dtype, width, rows):
    def build():
        layers = mlp(width, 8)
        with torch.no_grad():
            layers[0][0].weight.mul_(torch.logspace(-2, 1, width)[:, None])
        return layers

    reference, x = headrace.stream(build(), storage_dtype="fp8", device="cpu"), torch.randn(rows, width)
    model = headrace.stream(build(), budget="100KB", dtype=dtype, storage_dtype="fp8")
    there = x.to(DEVICE, model[0][0].weight.dtype).requires_grad_()
    results = [each[:2](values) for each, values in ((model, there), (reference, x.requires_grad_()))]
    for result in results:
        result.sum().backward()
    for ours, theirs in (results, (there.grad, x.grad)):
        assert_agrees(ours.cpu().float(), theirs, {"fp32": 2e-3, "bf16": 3e-2, "fp16": 4e-3}[dtype])


def test_widening_works_in_any_order_of_modes():
    reference, x = headrace.stream(mlp(), storage_dtype="fp8", device="cpu"), torch.randn(3, 128)
    model = headrace.stream(mlp(), budget="100KB", dtype="fp32", storage_dtype="fp8")
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.inference_mode):
        with mode():
            assert_agrees(model(x.to(DEVICE)).cpu(), reference(x), 2e-3)


def test_narrow_weights_are_widened_once_where_there_is_room():
    reference, x = headrace.stream(mlp(), storage_dtype="fp8", device="cpu"), torch.randn(3, 128)
    for budget, is_widened_again in (("1MB", False), ("140KB", True)):
        model = headrace.stream(mlp(), budget=budget, dtype="fp32", storage_dtype="fp8")
        copied = headrace.stats(model).bytes_copied
        with torch.no_grad():
            y, entered = own_functions_called(lambda model=model: model(x.to(DEVICE)))
            assert_agrees(y.cpu(), reference(x), 2e-3)
            assert ("widen_unscaled" in entered) == is_widened_again
            assert headrace.stats(model).bytes_copied == copied
            # In another dtype the widened copies are of no use, and the stored ones take their place.
            for _ in range(2):
                copied = headrace.stats(model).bytes_copied
                assert_agrees(model.half()(x.to(DEVICE).half()).cpu().float(), reference(x), 1e-2)
            assert headrace.stats(model).bytes_copied == copied


def mixture(experts_implementation, layers=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = tf.MixtralConfig(num_hidden_layers=layers, vocab_size=300, **sizes)
    model = tf.MixtralForCausalLM(config).eval()
    model.set_experts_implementation(experts_implementation)
    return model


EXPERT_BYTES = 3 * 64 * 256 * 4


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm", "eager"])
@pytest.mark.parametrize("budget", ["1500KB", "64MB"])
def test_only_chosen_experts_cross_and_none_is_copied_on_the_device(implementation, budget):
    plain, model = mixture("eager"), headrace.stream(mixture(implementation), budget=budget)
    with torch.no_grad():
        for ids in (tokens(4, 4), tokens(1, 1)):
            there = ids.to(DEVICE)
            model(there)
            copied = headrace.stats(model).bytes_copied
            logits, taken = peak_above(lambda there=there: model(there).logits)
            assert_agrees(logits.cpu(), plain(ids).logits, 2e-3)
            assert budget == "64MB" or taken < EXPERT_BYTES
    assert headrace.stats(model).bytes_copied - copied <= (0 if budget == "64MB" else 2 * 2 * EXPERT_BYTES)


@pytest.mark.parametrize("context", ["default device", "autocast"])
def test_experts_are_not_copied_under_a_default_device_or_autocast(context):
    plain, model = mixture("eager"), headrace.stream(mixture("batched_mm"), budget="1500KB")
    # The experts alone, since a router that rounds differently may choose others.
    inputs = torch.randn(16, 64), torch.randint(8, (16, 2)), torch.rand(16, 2)
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, plain))
    there = [each.to(DEVICE) for each in inputs]
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16) if context == "autocast" else DEVICE:
        ours(*there)
        y, taken = peak_above(lambda: ours(*there))
    assert_agrees(y.cpu(), theirs(*inputs), 2e-2 if context == "autocast" else 2e-3)
    assert taken < 2 * EXPERT_BYTES


def test_chosen_experts_are_on_their_way_before_they_are_needed():
    model = headrace.stream(mixture("batched_mm"), budget="1500KB")
    before = headrace.stats(model)
    with torch.no_grad():
        for token in range(2, 6):
            model(torch.tensor([[token]]).to(DEVICE))
    after = headrace.stats(model)
    assert after.prefetch_hits - before.prefetch_hits > 10 * (after.prefetch_misses - before.prefetch_misses) >= 0


@pytest.mark.parametrize("implementation", ["batched_mm", "eager"])
def test_running_routers_early_changes_no_value_and_copies_little_more(implementation, monkeypatch):
    """The embeddings are so large that no layer changes its input much, so the early guesses are right."""

    def build(experts):
        model = mixture(experts, 3)
        model.model.embed_tokens.weight.data *= 100
        return model

    def copied_by_tokens():
        plain, model = build("eager"), headrace.stream(build(implementation), budget="3MB")
        before, layers = headrace.stats(model).bytes_copied, []
        for ids in torch.arange(2, 10).view(-1, 1, 1):
            output, entered = own_functions_called(lambda ids=ids: model(ids.to(DEVICE)))
            assert_agrees(output.logits.cpu(), plain(ids).logits, 2e-3)
            layers.append(entered.count("_follow_router"))
        return headrace.stats(model).bytes_copied - before, layers

    with torch.no_grad():
        early, layers = copied_by_tokens()
        monkeypatch.setattr(Pipeline, "_follow_router", lambda *_: None)
        assert (layers, early < 1.25 * copied_by_tokens()[0]) == ([3] * 8, True)


def test_experts_that_are_gathered_whole_come_from_the_device_and_take_gradients():
    plain, model = mixture("eager"), headrace.stream(mixture("batched_mm"), budget="1500KB")
    for each, ids in ((plain, tokens(1, 3)), (model, tokens(1, 3).to(DEVICE))):
        each(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_agrees(ours.grad.cpu(), theirs.grad, 5e-3)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_leaves_pinned_memory_behind_and_reads_its_own_weights_again(tmp_path):
    def anonymous_bytes():
        with open("/proc/self/smaps_rollup") as lines:
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Anonymous:"))

    shared, plain, x = headrace.Budget("1GB"), mlp(), torch.randn(3, 128)
    headrace.save(plain, tmp_path)
    on_host = headrace.stream(mlp(), tmp_path, budget=shared, device="cpu", io="direct")
    large = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16))).requires_grad_(False)
    large = headrace.stream(large, budget="64MB", host_budget=shared)
    large(torch.ones(1, 2048).to(DEVICE)).cpu()
    in_parent = anonymous_bytes()
    if (child := os.fork()) == 0:
        status = 1
        try:
            torch.set_num_threads(1)
            assert anonymous_bytes() < in_parent - (60 << 20)
            assert_agrees(on_host(x), plain(x))
            with pytest.raises(headrace.HeadraceError, match="a forked process does not inherit"):
                headrace.save(large, tmp_path / "from-child")
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    headrace.save(large, tmp_path / "from-parent")


@pytest.mark.skipif(stand_in is None, reason="it needs a device that says what the test wants")
def test_memory_that_a_device_shares_with_the_host_is_counted_once(monkeypatch):
    gc.collect()  # No earlier model may keep the device's default budget alive.
    monkeypatch.setattr("headrace._engine.default_budget", lambda: SimpleNamespace(bytes=800_000_000))
    properties = SimpleNamespace(is_integrated=True)
    module = torch.get_device_module(DEVICE.type)
    monkeypatch.setattr(module, "get_device_properties", lambda device: properties, raising=False)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device=None: (1 << 20, 1 << 40))
    stats = headrace.stats(headrace.stream(mlp(), device=1))
    assert (stats.budget_bytes, stats.host_budget_bytes) == (700_000_000, 100_000_000)


def test_launchers_that_ask_for_the_cpu_get_it(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert headrace.stream(mlp())[0][0].weight.device.type == "cpu"
    assert headrace.stream(mlp(), device=DEVICE)[0][0].weight.device == DEVICE


@pytest.mark.parametrize("rank", ["-1", "99"])
def test_a_rank_without_a_device_of_its_number_takes_the_current_one(rank, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert headrace.stream(mlp())[0][0].weight.device == DEVICE


@pytest.fixture
def wrong_products(monkeypatch):
    right = device_product.DeviceProduct.result
    monkeypatch.setattr(device_product.DeviceProduct, "result", lambda product: right(product).roll(1, -1))
    first_use.check_first_use.cache_clear()


def test_a_device_that_computes_wrongly_is_refused_at_its_first_use(wrong_products):
    with pytest.raises(headrace.HeadraceError, match=rf"{DEVICE} has failed a check.*product.*device='cpu'"):
        headrace.stream(mlp(), budget="128KB")


def test_a_device_that_copies_wrongly_is_refused_at_its_first_use(monkeypatch):
    right = device_product.DeviceMemory.flat
    monkeypatch.setattr(device_product.DeviceMemory, "flat", lambda self, offset, *rest: right(self, offset + 4, *rest))
    if stand_in:  # Its copies go through the same function.
        monkeypatch.setattr("headrace.streaming.torch_device.TorchDevice.start_copy", lambda *_: None)
    first_use.check_first_use.cache_clear()
    with pytest.raises(headrace.HeadraceError, match="came back changed"):
        headrace.stream(mlp(), budget="128KB")


def test_a_device_that_decodes_wrongly_is_refused_at_its_first_use(monkeypatch):
    monkeypatch.setattr(torch, "bitwise_right_shift", torch.bitwise_left_shift)
    with pytest.raises(headrace.HeadraceError, match="decodes quantized weights"):
        first_use.check_first_use.__wrapped__(DEVICE)


def test_the_first_use_leaves_the_random_numbers_alone():
    model, state = mlp(), torch.get_rng_state()
    first_use.check_first_use.cache_clear()
    headrace.stream(model, budget="128KB")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def one_device(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr("signal.signal", lambda *_: None)


def test_the_doctor_passes_a_sound_device(one_device, capsys):
    assert doctor(Arguments(["json=true"]), sys.stdout) == 0
    (report,) = json.loads(capsys.readouterr().out)["accelerators"]
    assert (report["device"], report["warnings"]) == (str(DEVICE), [])
    assert list(report["faults"].values()) == [None] * 13
    assert report["streamed_bytes_per_second"] > 0


def test_the_doctor_names_what_fails(one_device, wrong_products, capsys):
    assert doctor(Arguments([]), sys.stdout) == 1
    assert f"  first use           FAILED: {DEVICE} has failed a check" in capsys.readouterr().out
