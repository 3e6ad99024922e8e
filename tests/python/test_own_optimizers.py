"""A program's own optimizer on a streamed model that exceeds its budget, against the same program on a plain one."""

import concurrent.futures
import copy
import ctypes
import gc
import io
import os
import pickle
import threading

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

import headrace
from headrace.streaming.handle import Handle
from headrace.training.disk_tensors import is_in_memory
from support.models import assert_agrees, mlp, run_python, tokens, transformers_model

BUDGET = 400_000
X = torch.linspace(-1, 1, 768).view(3, 256)


def twins(dtype=torch.float32, **options):
    """Each matrix takes more than half of the budget."""
    plain = mlp(256, 3).to(dtype)
    return headrace.stream(copy.deepcopy(plain), **{"budget": BUDGET, "dtype": dtype} | options), plain


def backward(model, factor=1.0):
    loss = model(factor * X.to(model[0][0].weight.dtype)).square().sum()
    loss.backward()
    return loss


def train(model, optimizer, steps=3, between=lambda model: None, **zeroing):
    for step in range(steps):
        backward(model), backward(model, step - 0.5)
        between(model)
        optimizer.step()
        optimizer.zero_grad(**zeroing)
    return optimizer


def assert_same_weights(ours, plain, tolerance=1e-4):
    for actual, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        assert_agrees(actual, expected, tolerance)


OPTIMIZERS = {
    "AdamW": lambda x: torch.optim.AdamW(x, lr=0.01, weight_decay=0.1),
    "fused": lambda x: torch.optim.AdamW(x, lr=0.01, fused=True),
    "Adam": lambda x: torch.optim.Adam(x, lr=torch.tensor(0.01), betas=(0.8, 0.9), weight_decay=0.1, maximize=True),
    "amsgrad": lambda x: torch.optim.Adam(x, lr=0.01, amsgrad=True),
    "fused amsgrad": lambda x: torch.optim.Adam(x, lr=0.01, amsgrad=True, fused=True),
    "fused SGD": lambda x: torch.optim.SGD(x, lr=0.01, fused=True),
    "fused Adagrad": lambda x: torch.optim.Adagrad(x, lr=0.01, eps=1e-4, fused=True),
    "SGD": lambda x: torch.optim.SGD(x, lr=0.01, momentum=0.9, foreach=True),
    "RMSprop": lambda x: torch.optim.RMSprop(x, lr=0.001),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_accumulating_clipping_and_stepping(name):
    (ours, plain), norms = twins(), []

    def clip(model):
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        assert all(isinstance(each.grad, Handle) == (model is ours) for each in model.parameters())

    optimizers = [train(model, OPTIMIZERS[name](model.parameters()), between=clip) for model in (ours, plain)]
    assert min(norms) > 0.5
    assert_agrees(torch.stack(norms[:3]), torch.stack(norms[3:]))
    assert_same_weights(ours, plain)
    for actual, expected in zip(*(each.state.values() for each in optimizers), strict=True):
        assert actual.keys() == expected.keys()
        assert isinstance(actual.get("exp_avg"), Handle) == (name in ("AdamW", "fused", "Adam"))
        for key, values in expected.items():
            assert_agrees(actual[key], values, 1e-3)
    assert headrace.stats(ours).peak_bytes <= headrace.stats(ours).budget_bytes == BUDGET


def test_clipping_and_a_step_move_each_byte_once():
    ours, _ = twins()
    optimizer, size = train(ours, torch.optim.AdamW(ours.parameters()), 1), sum(x.nbytes for x in ours.parameters())
    backward(ours)
    nn.utils.clip_grad_norm_(ours.parameters(), 0.5)
    before = headrace.stats(ours)
    nn.utils.clip_grad_norm_(ours.parameters(), 0.1, foreach=True)
    optimizer.step()
    ours(X)
    assert headrace.stats(ours).bytes_written - before.bytes_written == 3 * size


def test_bfloat16_rounds_as_pytorchs_fused_step_does():
    ours, plain = twins(torch.bfloat16, budget=200_000)
    optimizers = [torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True) for model in (ours, plain)]
    for step in range(3):
        torch.manual_seed(step)
        for own, other in zip(ours.parameters(), plain.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            own.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert all(state["exp_avg"].dtype == torch.bfloat16 for state in optimizers[0].state.values())
    assert isinstance(optimizers[0].state[ours[0][0].weight]["exp_avg"], Handle)
    assert_same_weights(ours, plain, 1e-4)


def edit_weights(model):
    with torch.no_grad():
        model[0][0].weight.clamp_(-0.05, 0.05)
        model[1][0].weight.data = model[1][0].weight.data * 0.9


EDITS = {
    "by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "by the largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm_type="inf"),
    "rows": lambda model: model[0][0].weight.grad[::2].zero_(),
    "through data": lambda model: model[0][0].weight.grad.data.div_(-3).add_(torch.eye(256)),
    "assigned": lambda model: setattr(
        model[0][0].weight, "grad", torch.linalg.qr(model[1][0].weight.grad + 5 * torch.eye(256))[0].contiguous()
    ),
    "dropped": lambda model: setattr(model[1][0].weight, "grad", None),
    "weights": edit_weights,
}


@pytest.mark.parametrize("name", EDITS)
def test_what_programs_do_between_backward_and_step(name):
    ours, plain = twins()
    for model in (ours, plain):
        train(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3), between=EDITS[name], set_to_none=False)
    assert_same_weights(ours, plain)


def test_a_gradient_outlasts_the_step_and_one_that_is_kept_outlasts_the_next():
    kept = []
    for model in twins():
        optimizer, weight = torch.optim.AdamW(model.parameters(), lr=0.01), model[0][0].weight
        backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        backward(model)
        first, before = weight.grad, copy.deepcopy(model)
        optimizer.zero_grad()
        train(model, optimizer, 1)
        kept.append([first, before[0][0].weight, weight])
    for actual, expected in zip(*kept, strict=True):
        assert_agrees(actual, expected)


def test_closures_schedulers_hooks_and_a_second_optimizer():
    ours, plain = twins()
    for model in (ours, plain):
        first, second = (torch.optim.AdamW(model.parameters(), lr=0.01) for _ in range(2))
        first.register_step_pre_hook(lambda *_, model=model: model.zero_grad())
        scheduler = torch.optim.lr_scheduler.StepLR(first, 1, 0.5)
        for _ in range(2):
            assert first.step(lambda model=model: backward(model)) > 0
            scheduler.step()
            train(model, second, 1)
    assert_same_weights(ours, plain)


def test_a_tensor_that_was_added_to_a_gradient_may_change_at_once():
    ours, plain = twins()
    for model in (ours, plain):
        weight, given = model[0][0].weight, torch.empty(256, 256)
        torch.optim.AdamW(model.parameters())
        for _ in range(50):
            weight.backward(given.fill_(1))
            given.fill_(1000)
    assert isinstance(ours[0][0].weight.grad, Handle)
    assert_agrees(ours[0][0].weight.grad, plain[0][0].weight.grad, 0)


class Momentum(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        self._init_group(self.param_groups[0], *(lists := [[] for _ in range(6)]))
        for weight, gradient, mean in zip(*lists[:3], strict=True):
            weight.sub_(0.01 * mean.lerp_(gradient, 0.1))


class Counting(torch.optim.AdamW):
    def step(self):
        self.count = getattr(self, "count", 0) + 1
        super().step()


@pytest.mark.parametrize("kind", [Momentum, Counting])
def test_the_engine_steps_only_where_adams_own_rule_would_run(kind):
    ours, plain = twins()
    optimizer, _ = (train(model, kind(model.parameters(), lr=0.01)) for model in (ours, plain))
    assert isinstance(optimizer.state[ours[0][0].weight]["exp_avg"], Handle) == (kind is Counting)
    assert_same_weights(ours, plain)


def test_a_step_count_that_is_reset_keeps_the_moments():
    ours, plain = twins()
    for model in (ours, plain):
        optimizer = train(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        for state in optimizer.state.values():
            state["step"].zero_()
        train(model, optimizer, 1)
    assert_same_weights(ours, plain)


def test_a_thread_that_only_reads_changes_nothing():
    (watched, alone), stop, outputs = (twins()[0], twins()[0]), threading.Event(), []

    @torch.no_grad()
    def read():
        while not stop.is_set():
            outputs.append(watched(X))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        try:
            train(watched, torch.optim.AdamW(watched.parameters()), 20)
        finally:
            stop.set()
        reading.result()
    train(alone, torch.optim.AdamW(alone.parameters()), 20)
    assert len(outputs) > 3
    assert_same_weights(watched, alone, 0)


def test_a_forked_child_keeps_its_own_run_while_its_parent_trains_on():
    """Each of two generations forks with a clipped gradient, waits for its parent's steps, and then takes its own."""
    code = """
import copy, os, torch, headrace
torch.set_num_threads(1)
plain = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
models = plain, headrace.stream(copy.deepcopy(plain), budget=500_000)
optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3) for model in models]
def backward(x):
    for model in models:
        model(torch.full([256], x)).square().sum().backward(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
def step(x):
    backward(x)
    for optimizer in optimizers: optimizer.step(), optimizer.zero_grad(set_to_none=False)
def agree():
    states = ([y for x, state in each.state.items() for y in (x, x.grad, *state.values())] for each in optimizers)
    print(all(torch.allclose(a, b, atol=1e-5) for a, b in zip(*states, strict=True)), flush=True)
for _ in range(2):
    step(1.0), backward(0.5)
    assert type(models[1][0].weight.grad) is not torch.Tensor
    from_parent, to_child = os.pipe()
    if os.fork() == 0:
        os.read(from_parent, 1), agree(), step(-2.0), step(0.3), agree(), os._exit(0)
    step(3.0), step(-1.0), os.write(to_child, b"."), os.wait(), agree()
"""
    assert run_python(code).split() == ["True"] * 6


def through_numpy(tensor):
    tensor.numpy()[::2] *= 0.5


def through_its_address(tensor):
    ctypes.memset(tensor[1:].data_ptr(), 0, 4096)


def through_its_storage(tensor):
    torch.empty(0).set_(tensor.untyped_storage())[:300] = 0


@pytest.mark.parametrize("edit", [through_numpy, through_its_address, through_its_storage])
@pytest.mark.parametrize("fused", [False, True])
def test_gradients_and_moments_are_edited_through_their_memory(edit, fused):
    arrays = []
    for model in (pair := twins()):
        optimizer = train(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, fused=fused), 1)

        def between(model, optimizer=optimizer):
            edit(model[0][0].weight.grad), edit(optimizer.state[model[1][0].weight]["exp_avg"])

        backward(model)
        arrays.append(numpy.asarray(model[2][0].weight.grad))
        train(model, optimizer, between=between, set_to_none=False)
        backward(model)
    assert_same_weights(*pair)
    assert_agrees(*map(torch.from_numpy, arrays))  # An array goes on showing its gradient.


def test_gradients_and_moments_go_into_safetensors():
    files = []
    for model in twins():
        weight, optimizer = model[0][0].weight, train(model, torch.optim.AdamW(model.parameters()))
        backward(model)
        files.append(safetensors.torch.save({"gradient": weight.grad} | optimizer.state[weight]))
        assert not is_in_memory(weight.grad)
    for name, expected in safetensors.torch.load(files[1]).items():
        assert_agrees(safetensors.torch.load(files[0])[name], expected, 1e-3)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_loss_scaler_skips_and_unscales(amsgrad):
    ours, plain = twins()
    for model in (ours, plain):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-2, fused=True, amsgrad=amsgrad)
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, 1):
            scaler.scale(factor * model(X).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2**15
    assert_same_weights(ours, plain)


def test_saved_state_is_pytorchs_own_in_both_directions():
    ours, plain = twins()
    files = [io.BytesIO(), io.BytesIO()]
    for model, file in zip((ours, plain), files, strict=True):
        optimizer = train(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        torch.save({"model": model.state_dict(keep_vars=True), "optimizer": optimizer.state_dict()}, file)
        assert len(pickle.loads(pickle.dumps(optimizer.state_dict()))["state"]) == 6
    resumed = twins()
    for model, file in zip(resumed, reversed(files), strict=True):
        saved, optimizer = torch.load(io.BytesIO(file.getvalue())), torch.optim.AdamW(model.parameters())
        assert type(saved["model"]["0.0.weight"]) is nn.Parameter
        assert type(saved["optimizer"]["state"][0]["exp_avg"]) is torch.Tensor
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        assert isinstance(optimizer.state[model[0][0].weight]["exp_avg"], Handle) == (model is resumed[0])
        train(model, optimizer)
    assert_same_weights(*resumed)


def test_a_trained_model_is_cast_resized_saved_and_compiled(tmp_path):
    plain, _ = transformers_model("llama")
    plain.save_pretrained(tmp_path)
    ours = headrace.load(tmp_path, budget="300KB")
    for model in (ours, plain):
        for size in (300, 310):
            torch.manual_seed(0)
            model.resize_token_embeddings(size, mean_resizing=False)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
            for _ in range(2):
                model(tokens(), labels=tokens()).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    assert all(isinstance(each, Handle) for each in ours.parameters())
    ours.save_pretrained(tmp_path)
    assert_same_weights(type(plain).from_pretrained(tmp_path), plain)
    expected = plain(tokens()).logits
    assert_agrees(headrace.compile_regions(ours, backend="aot_eager")(tokens()).logits, expected)
    prompt = tokens(1)
    continued = plain.generate(prompt, max_new_tokens=4, do_sample=False)[0, -4:].tolist()
    assert headrace.generate(ours, prompt.tolist(), max_new_tokens=4)[0].token_ids == continued
    assert_agrees(ours.double()(tokens()).logits.float(), expected)


def test_what_fits_or_has_no_optimizer_stays_ordinary():
    roomy, alone = twins(budget="32MB")[0], twins()[0]
    optimizer = torch.optim.AdamW(roomy.parameters())
    backward(roomy), backward(alone), optimizer.step()
    tensors = [roomy[0][0].weight.grad, alone[0][0].weight.grad, optimizer.state[roomy[0][0].weight]["exp_avg"]]
    assert all(type(each) is torch.Tensor for each in tensors)


def test_a_budget_without_room_for_buffers_trains_in_memory_and_says_so():
    ours, plain = twins(budget="100KB")
    with pytest.warns(UserWarning, match="stay in memory, outside the budget.*no room") as caught:
        train(ours, torch.optim.AdamW(ours.parameters(), lr=0.01))
    train(plain, torch.optim.AdamW(plain.parameters(), lr=0.01))
    assert len(caught) == 1
    assert_same_weights(ours, plain)


def test_the_budget_gets_everything_back_without_a_collection():
    shared = headrace.Budget(BUDGET)
    gc.disable()
    try:
        model = twins(budget=shared)[0]
        train(model, torch.optim.AdamW(model.parameters()))
        del model
        assert headrace.stats(shared).held_bytes == 0
    finally:
        gc.enable()


def test_training_and_saving_add_little_to_the_process(tmp_path):
    code = """
import re, sys, torch, headrace
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
def run(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.ones(2, 1024)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), optimizer.zero_grad()
    torch.save([model.state_dict(), optimizer.state_dict()], sys.argv[1] + "/saved.pt")
def streamed(layers):
    with headrace.init_empty_weights():
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
    return headrace.stream(model, dict.fromkeys(model.state_dict(), torch.eye(1024)), budget="8MB")
run(streamed(3))
before = peak()
run(streamed(40))
print(peak() - before)
"""
    returns_freed_blocks = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    assert int(run_python(code, tmp_path, env=returns_freed_blocks)) < 30e6  # The gradients alone are 168 MB.
