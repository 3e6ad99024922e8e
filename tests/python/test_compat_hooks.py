"""accelerate's hooks, on the CPU."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import accelerate.big_modeling
import pytest
import torch
from torch import nn

import headrace
from headrace.compat.accelerate import cpu_offload, disk_offload, hooks
from headrace.compat.accelerate.big_modeling import attach_layerwise_casting_hooks
from support.models import assert_agrees, mlp

X = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
FP8 = torch.float8_e4m3fn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(128, 96), nn.BatchNorm1d(96)
        self.conv, self.last = nn.Conv1d(8, 8, 1), nn.Linear(96, 5)

    def forward(self, x):
        return self.last(self.conv(self.norm(self.first(x)).unflatten(1, (8, 12))).flatten(1))


class Affine(hooks.ModelHook):
    def __init__(self, factor):
        self.factor, self.attached = factor, False

    def init_hook(self, module):
        self.attached = True
        return module

    def pre_forward(self, module, x):
        return (x * self.factor + 1,), {}

    def post_forward(self, module, output):
        return output * self.factor + 1

    def detach_hook(self, module):
        self.attached = False
        return module


def test_adding_replacing_chaining_and_removing():
    model, plain, first, second = Net(), Net(), Affine(2), Affine(3)
    assert hooks.add_hook_to_module(model, first) is model
    assert (model.forward.__name__, list(inspect.signature(model.forward).parameters)) == ("forward", ["x"])
    assert torch.equal(model(X), plain(X * 2 + 1) * 2 + 1)
    hooks.add_hook_to_module(model, second)
    assert (model._hf_hook, first.attached) == (second, False)
    assert torch.equal(model(X), plain(X * 3 + 1) * 3 + 1)
    hooks.add_hook_to_module(model, first, append=True)
    assert model._hf_hook.hooks == (second, first)
    assert torch.equal(model(X), (plain((X * 3 + 1) * 2 + 1) * 3 + 1) * 2 + 1)
    hooks.remove_hook_from_module(model)
    assert (first.attached, second.attached, vars(model).keys()) == (False, False, vars(plain).keys())
    assert torch.equal(model(X), plain(X))


def test_no_grad_is_read_on_each_call():
    model = hooks.add_hook_to_module(Net(), hooks.ModelHook())
    assert model(X).requires_grad
    model._hf_hook.no_grad = True
    assert not model(X).requires_grad


def test_a_graph_module_can_be_edited_after_its_hook_is_gone():
    traced = hooks.add_hook_to_module(torch.fx.symbolic_trace(Net()), Affine(2))
    assert torch.equal(traced(X), Net()(X * 2 + 1) * 2 + 1)
    hooks.remove_hook_from_module(traced, recurse=True)
    *_, last, output = traced.graph.nodes
    with traced.graph.inserting_after(last):
        output.args = (traced.graph.call_function(torch.sigmoid, (last,)),)
    traced.recompile()
    assert torch.equal(traced(X), Net()(X).sigmoid())


def by_hand(model, **options):
    for child in model.children():
        hooks.add_hook_to_module(child, hooks.AlignDevicesHook("cpu", offload=True, **options))


class Lazy:
    def __init__(self, state):
        self.state = {name: tensor.clone() for name, tensor in state.items()}
        self.keys = self.state.keys

    def __contains__(self, name):
        return name in self.state

    def __getitem__(self, name):
        return self.state[name]


WAYS = {
    "by hand": by_hand,
    "attached": lambda model, **options: hooks.attach_align_device_hook(model, "cpu", True, **options),
    "from a map": lambda model, **options: hooks.attach_align_device_hook(
        model, "cpu", True, model.state_dict(), **options
    ),
    "from a lazy map": lambda model, **options: cpu_offload(model, state_dict=Lazy(model.state_dict()), **options),
    "preloaded": lambda model, **options: cpu_offload(model, preload_module_classes=["Net"], **options),
}


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("way", [*WAYS, "to disk"])
def test_offloaded_tensors_are_meta_between_calls_and_come_back(way, offload_buffers, tmp_path):
    model, plain = Net(), Net()
    WAYS.get(way, lambda model, **options: disk_offload(model, tmp_path, **options))(
        model, offload_buffers=offload_buffers
    )
    for training in (True, False):
        assert_agrees(model.train(training)(X), plain.train(training)(X))
        assert all(parameter.is_meta for parameter in model.parameters())
        assert model.norm.running_mean.is_meta == offload_buffers
    twin = copy.deepcopy(model)
    hooks.remove_hook_from_submodules(model)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert_agrees(twin(X), plain(X))


def test_a_deep_copy_runs_its_own_weights():
    model = hooks.add_hook_to_module(Net(), hooks.ModelHook())
    twin = copy.deepcopy(model)
    twin.last.weight.data.zero_()
    assert torch.equal(twin(X), twin.last.bias.expand(4, 5))
    assert torch.equal(model(X), Net()(X))


def test_a_pickled_module_keeps_its_hook():
    model = hooks.add_hook_to_module(nn.Tanh(), hooks.ModelHook())
    model._hf_hook.no_grad = True
    assert not pickle.loads(pickle.dumps(model))(X.clone().requires_grad_()).requires_grad


@pytest.mark.parametrize("casting", [False, True])
def test_an_exception_leaves_no_weight_in_place(casting, tmp_path):
    model = Net()
    attach_layerwise_casting_hooks(model, FP8, torch.float32) if casting else disk_offload(model, tmp_path)
    before, expected = list(model.parameters()), model(X)
    for wrong in (X[:, :7], X[:1]):
        with pytest.raises((RuntimeError, ValueError)):
            model(wrong)
        assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert torch.equal(model(X), expected)


def test_threads_share_an_offloaded_model(tmp_path):
    model, plain = disk_offload(mlp(), tmp_path), mlp()
    with ThreadPoolExecutor(4) as pool:
        for scale, result in enumerate(pool.map(lambda scale: model(X * scale), range(40))):
            assert_agrees(result, plain(X * scale))
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("skipped", [None, ["^last"]])
@pytest.mark.parametrize(
    ("storage", "compute"),
    [(torch.half, torch.float), (FP8, torch.float), (torch.float8_e5m2, torch.bfloat16), (FP8, torch.double)],
)
def test_layerwise_casting_computes_what_accelerate_does(storage, compute, skipped):
    ours, theirs = Net().to(compute), Net().to(compute)
    attach_layerwise_casting_hooks(ours, storage, compute, skipped)
    accelerate.big_modeling.attach_layerwise_casting_hooks(theirs, storage, compute, skipped)
    for model in (ours, copy.deepcopy(ours)):
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                assert_agrees(model(X.to(compute)), theirs(X.to(compute)), 0.03 if compute == torch.bfloat16 else 1e-5)
        assert [p.dtype for p in model.parameters()] == [p.dtype for p in theirs.parameters()]
    assert ours.first.bias.dtype == storage
    if compute != torch.double:
        assert headrace.stats(ours).peak_bytes < ours.first.weight.numel()


def test_layerwise_casting_passes_gradients_and_sees_new_weights():
    model, plain = mlp(), mlp().half().float()
    attach_layerwise_casting_hooks(model, torch.half, torch.float)
    for each in (model, plain):
        each(X).sum().backward()
        each[0][0].weight.data = each[1][0].weight.data.clone()
        each[2][0].weight.data.neg_()
    assert_agrees(model[3][0].weight.grad.float(), plain[3][0].weight.grad, 1e-3)
    assert_agrees(model(X), plain(X))


@pytest.mark.parametrize("order", ["cast, offload", "offload, cast", "stream, cast"])
def test_layerwise_casting_combines_with_offload(order, tmp_path):
    model = mlp()
    steps = {
        "cast": lambda: attach_layerwise_casting_hooks(model, FP8, torch.float),
        "offload": lambda: disk_offload(model, tmp_path),
        "stream": lambda: headrace.stream(model, budget="128KB"),
    }
    for step in order.split(", "):
        steps[step]()
    for _ in range(2):
        assert_agrees(model(X), mlp().to(FP8).float()(X))
        assert model[0][0].weight.dtype == FP8


@pytest.mark.parametrize(("dtype", "expected"), [(FP8, [448, 448, 448, -448]), (torch.half, [448, 465, 1000, -65504])])
def test_layerwise_casting_clamps_and_names_what_overflows(dtype, expected):
    model = nn.Sequential(nn.Linear(4, 1, bias=False))
    model[0].weight.data[0] = torch.tensor([448.0, 465, 1000, -70000])
    with pytest.warns(UserWarning, match=r"'0\.weight'"):
        attach_layerwise_casting_hooks(model, dtype, torch.float)
    assert model(torch.eye(4)).flatten().tolist() == expected


def test_layerwise_casting_leaves_a_weight_that_an_embedding_shares():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    attach_layerwise_casting_hooks(model, FP8, torch.float)
    assert [layer.weight.dtype for layer in model] == [torch.float, FP8, torch.float]
