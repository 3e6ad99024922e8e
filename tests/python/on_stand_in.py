"""The stand-in accelerator notices deliberate faults. test_stand_in.py runs this in a process of its own."""

import copy
import io

import pytest
import torch
from torch import nn

from headrace.streaming.torch_device import TorchDevice
from support import devices
from support.models import assert_agrees, tokens, transformers_model

DEVICE = torch.device("toy", 0)


@pytest.fixture(autouse=True)
def _start_and_end_idle():
    torch.accelerator.synchronize()
    yield
    torch.accelerator.synchronize()


@pytest.mark.parametrize(
    ("is_pinned", "non_blocking", "arrives"), [(True, True, 2), (True, False, 1), (False, True, 1), (False, False, 1)]
)
def test_a_host_buffer_that_is_reused_too_early_spoils_only_a_pinned_copy_that_does_not_block(
    is_pinned, non_blocking, arrives
):
    host = torch.ones(4, pin_memory=is_pinned)
    assert host.is_pinned() == is_pinned
    values = host.to(DEVICE, non_blocking=non_blocking)
    host.fill_(2)
    assert values.tolist() == [arrives] * 4


def test_a_copy_to_pinned_memory_arrives_only_when_it_is_waited_for():
    host, values = torch.zeros(4).pin_memory(), torch.ones(4, device=DEVICE)
    host.copy_(values, non_blocking=True)
    first = torch.accelerator.current_stream().record_event()
    host.copy_(values * 3, non_blocking=True)
    assert (first.query(), host.sum()) == (False, 0)
    first.synchronize()
    assert (first.query(), host.sum()) == (True, 4)
    while not torch.accelerator.current_stream().query():
        pass
    assert host.sum() == 12
    assert torch.zeros(4).copy_(values, non_blocking=True).sum() == 4


def test_reading_before_another_streams_write_is_noticed():
    values, side = torch.empty(8, device=DEVICE), torch.Stream()
    with side:
        values[:4].fill_(1)
    assert values[4:].isnan().all()
    with pytest.raises(devices.RaceError, match=r"sum.* does not wait for .*fill.* bytes 0 to 16"):
        values.sum()
    torch.accelerator.current_stream().wait_stream(side)
    assert values[:4].sum().item() == 4


def test_writing_before_another_streams_read_is_noticed():
    values, side = torch.ones(4).to(DEVICE), torch.Stream()
    too_early = torch.accelerator.current_stream().record_event()
    total = values.sum()
    in_time = torch.accelerator.current_stream().record_event()
    with side:
        side.wait_event(too_early)
        with pytest.raises(devices.RaceError, match=r"does not wait for .*sum"):
            values.zero_()
        side.wait_event(in_time)
        assert values.zero_().sum().item() == 0
    assert total.item() == 4


def test_new_memory_may_still_be_in_use_on_its_own_stream():
    torch.ones(4, device=DEVICE)
    values = torch.empty(4, device=DEVICE)
    with torch.Stream(), pytest.raises(devices.RaceError, match="last owner"):
        values.zero_()


def test_freeing_what_another_stream_uses_needs_record_stream():
    def free_in_use(is_recorded):
        values, side = torch.ones(4).to(DEVICE), torch.Stream()
        with side:
            total = values.sum()
            if is_recorded:
                values.record_stream(side)
            del values
            return total.item()

    assert free_in_use(True) == 4
    with pytest.raises(devices.RaceError, match="freed memory"):
        free_in_use(False)


def test_a_copy_must_lie_inside_one_pinned_range():
    host, device, values = torch.ones(300, dtype=torch.uint8), TorchDevice(DEVICE), torch.zeros(50).byte().to(DEVICE)
    assert all(device.pin(host.data_ptr() + first, 100) for first in (0, 100))
    for first in (75, 175):
        for target, source in ((values, host[first : first + 50]), (host[first : first + 50], values)):
            with pytest.raises(RuntimeError, match="invalid argument"):
                target.copy_(source)
    assert [values.copy_(host[first : first + 50]).sum().item() for first in (50, 100, 200)] == [50] * 3
    for first in (0, 100):
        device.unpin(host.data_ptr() + first)
    assert values.copy_(host[75:125]).sum().item() == 50


def test_mixed_devices_are_refused_where_cuda_refuses_them():
    values, number, rows = torch.ones(2, 2, device=DEVICE), torch.tensor(2.0), torch.tensor([1])
    assert (values * number)[rows].tolist() == [[2, 2]]
    for refused in (
        lambda: values + torch.ones(1),
        lambda: values + number.to("toy:1"),
        lambda: number.add_(values.sum()),
        lambda: torch.ones(2)[rows.to(DEVICE)],
        lambda: nn.functional.embedding(rows, values),
        lambda: torch.ops.aten.embedding_backward(values[:1], rows, 2, -1, False, False),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            refused()


def test_fused_adam_needs_its_count_of_steps_on_the_device():
    parameter = nn.Parameter(torch.ones(3, device=DEVICE))
    parameter.grad, optimizer = torch.ones_like(parameter), torch.optim.Adam([parameter], 0.25, fused=True)
    optimizer.step()
    assert parameter.tolist() == pytest.approx([0.75] * 3)
    optimizer.state[parameter]["step"] = torch.tensor(1.0)
    with pytest.raises(RuntimeError, match="state_steps on cpu"):
        optimizer.step()


def test_a_bad_index_fails_at_the_next_wait():
    chosen = torch.ones(2, device=DEVICE)[torch.tensor([5], device=DEVICE)]
    with pytest.raises(RuntimeError, match=r"device-side.*out of bounds"):
        chosen.cpu()


def test_every_allocation_counts_on_its_own_device(monkeypatch):
    assert torch.accelerator.memory_allocated(1) == 0
    torch.accelerator.reset_peak_memory_stats(1)
    with torch.accelerator.device_index(1):
        view = (torch.ones(1000, device="toy") * 2)[:1]
    assert (torch.accelerator.memory_allocated(1), torch.accelerator.max_memory_allocated(1)) == (4096, 8192)
    monkeypatch.setattr(devices.usage[1], "capacity_bytes", 5120)
    assert torch.accelerator.get_memory_info(1) == (1024, 5120)
    with pytest.raises(torch.OutOfMemoryError):
        view.repeat(257)
    del view
    assert torch.accelerator.memory_allocated(1) == 0


def test_a_device_has_its_own_random_numbers():
    torch.manual_seed(3)
    on_cpu = torch.get_rng_state()
    first, second = torch.randn(4, device=DEVICE).tolist(), torch.randn(4, device=DEVICE).tolist()
    assert torch.equal(torch.get_rng_state(), on_cpu)
    torch.manual_seed(3)
    assert torch.randn(4, device=DEVICE).tolist() == first != second


def test_modules_move_copy_and_save_as_on_cuda():
    model, file = nn.Linear(2, 2), io.BytesIO()
    weight, expected = model.weight, model.weight.tolist()
    assert model.to(DEVICE).weight is weight
    torch.save(copy.deepcopy(model).weight, file)
    file.seek(0)
    loaded = torch.load(file)
    assert (loaded.device, loaded.tolist()) == (DEVICE, expected)


def test_adam_takes_all_the_roots_at_once_as_its_default_on_cuda_does():
    parameters = [nn.Parameter(torch.ones(1024, device=DEVICE)) for _ in range(8)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.Adam(parameters)
    optimizer.step()
    torch.accelerator.reset_peak_memory_stats()
    optimizer.step()
    assert torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated() == 8 * 4096


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_weights_are_flattened_as_for_cudnn(kind):
    plain, x = kind(3, 4, 2), torch.randn(5, 2, 3)
    model = copy.deepcopy(plain).to(DEVICE)
    assert len({each.untyped_storage().data_ptr() for each in model.parameters()}) == 1
    assert_agrees(model(x.to(DEVICE))[0].cpu(), plain(x)[0])
    model.weight_hh_l0.data = model.weight_hh_l0.detach().clone()
    with pytest.warns(UserWarning, match="contiguous chunk"):
        model(x.to(DEVICE))


def test_transformers_decodes_experts_in_batches_and_compiles_for_a_static_cache(monkeypatch):
    from transformers.integrations import moe

    model, batched, products, compiled = transformers_model("mixtral", 1)[0], moe._batched_linear, [], []
    monkeypatch.setattr(moe, "_batched_linear", lambda *args, **kwargs: products.append(1) or batched(*args, **kwargs))
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(options["mode"]) or function)
    for device, is_gpu in (("cpu", False), (DEVICE, True)):
        model.to(device).generate(tokens(1).to(device), max_new_tokens=2, cache_implementation="static")
        assert (bool(products), compiled) == (is_gpu, ["reduce-overhead"] * is_gpu)


def test_autocast_narrows_products_and_widens_norms():
    x = torch.ones(2, 2, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        product = x @ x
        assert (product.dtype, product.tanh().dtype) == (torch.bfloat16, torch.bfloat16)
        assert nn.functional.layer_norm(product, [2]).dtype == torch.float32
