"""Every operator, and every method of Tensor, gives a handle the plain result or a refusal by name."""

import functools
import inspect
import itertools
import warnings

import pytest
import torch
from torch import nn

import headrace
from support.models import run_tests
from support.operators import assert_same, compare, handle_of


@pytest.mark.timeout(3000)
def test_every_operator_in_every_form_and_position():
    assert " passed" in run_tests("on_operators.py")


def test_the_comparison_notices_a_wrong_result_and_a_lost_edit():
    def wrong(tensor):
        return tensor + (type(tensor) is torch.Tensor)

    def lost(tensor):
        (tensor if type(tensor) is torch.Tensor else tensor.clone()).add_(1)

    for function in (wrong, lost):
        with pytest.raises(AssertionError):
            list(compare(function, (torch.ones(3),), {}))


VALUES = torch.linspace(0.1, 0.9, 16).view(4, 4) + torch.eye(4)
ARGUMENTS = [
    (),
    (VALUES.t(),),
    (VALUES.t(), VALUES),
    (0,),
    (0, 1),
    (2.0,),
    ([4, 4],),
    (torch.float64,),
    (torch.int32,),
    (0, torch.tensor([1])),
    (0, torch.tensor([1]), 2.0),
    (VALUES > 0.5, 2.0),
    (torch.Tensor,),
    (nn.Parameter,),
    (abs,),
    (VALUES.t(), max),
    (VALUES.t(), VALUES, max),
]
SPECIAL_METHODS = [
    name
    for name in dir(torch.Tensor)
    if name.startswith("__") and name not in dir(object) and "torch" not in name and "state" not in name
    if name
    not in ("__dict__", "__module__", "__weakref__", "__annotations__", "__firstlineno__", "__static_attributes__")
]
METHODS = [name for name in dir(torch.Tensor) if not name.startswith("_")] + SPECIAL_METHODS
REFUSED = {
    *("as_strided_", "as_subclass", "const_data_ptr", "data_ptr", "resize_", "resize_as_", "set_", "share_memory_"),
    *("squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
}


def comparable(result):
    if type(result).__name__ == "PyCapsule":
        return torch.from_dlpack(result) if "dltensor" in repr(result) else None
    if hasattr(result, "__next__"):
        return list(result)
    if type(result).__module__ == "numpy":
        return torch.tensor(result)
    if hasattr(result, "is_shared") and not torch.is_tensor(result):
        return result.nbytes(), result.size(), result.device
    return None if isinstance(result, torch.utils.hooks.RemovableHandle | type) else result


def use(name, on_the_class, tensor, *args):
    if not callable(inspect.getattr_static(torch.Tensor, name)):
        return comparable(getattr(tensor, name))
    method = functools.partial(getattr(torch.Tensor, name), tensor) if on_the_class else getattr(tensor, name)
    result = comparable(method(*args))
    return None if name.startswith("new") and name not in ("new_ones", "new_tensor", "new_zeros") else result


@pytest.mark.parametrize("on_the_class", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_every_method_and_property(on_the_class):
    compared, refused, failures = set(), set(), {}
    for name, args in itertools.product(METHODS, ARGUMENTS):
        if on_the_class and name == "as_subclass":  # PyTorch asks no subclass about this one, and raises its own error.
            continue
        try:
            found = set(compare(functools.partial(use, name, on_the_class), (VALUES, *args), {}))
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"[:200]
            continue
        compared |= {name} if "same" in found else set()
        refused |= {name} if "refused" in found else set()
    assert not failures
    assert refused <= REFUSED
    assert len(compared) > 500


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64])
def test_a_tensor_is_made_from_a_list_of_single_values(dtype):
    values = (VALUES - 0.5).relu().mul(9).to(dtype)[0]
    assert torch.equal(torch.tensor(list(handle_of(values))), values)


@pytest.mark.parametrize(
    "view",
    [
        lambda w: w.view(torch.int32),
        lambda w: w[1:].view(torch.int16)[:, 1::2],
        lambda w: w[2:].view(torch.int64),
        lambda w: w.view(torch.uint8)[1, 3:9],
        lambda w: torch.view_as_complex(w.view(4, 2, 2)).conj(),
        lambda w: torch.view_as_complex(w.view(4, 2, 2)).conj().imag,
        lambda w: w.diagonal(1),
        lambda w: w.unfold(1, 2, 2).movedim(2, 0),
    ],
)
def test_a_view_follows_its_weight_and_edits_it(view):
    def through(weight):
        viewed = view(weight)
        weight.mul_(3)
        seen = viewed.clone()
        viewed[0] += 1
        return seen

    weight, plain = handle_of(VALUES), VALUES.clone()
    assert_same(through(weight), through(plain))
    assert torch.equal(weight, plain)


@pytest.mark.parametrize(
    "use",
    [
        lambda storage: storage.clone(),
        lambda storage: storage.tolist(),
        lambda storage: storage.data_ptr(),
        lambda storage: storage.share_memory_(),
        lambda storage: storage.resize_(0),
        lambda storage: storage[0],
        bytes,
    ],
)
def test_a_storage_refuses_what_needs_memory(use):
    with warnings.catch_warnings(action="ignore"):
        for storage in (handle_of(VALUES).untyped_storage(), handle_of(VALUES).storage()):
            with pytest.raises(headrace.HeadraceError, match=r"'weight' has no storage.*clone"):
                use(storage)
