"""Launching an operator: its results are allocated at once, and the CPU's kernel fills them when the queue runs."""

import contextlib
import functools
from typing import NamedTuple

import torch

from support.stand_in import memory, placement, randomness, streams
from support.stand_in.exclusive import exclusive

_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_MASKS = (torch.bool, torch.uint8)
_CPU = torch.device("cpu")


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple
    dtype: torch.dtype


class _Outcome(NamedTuple):
    """What a call does, apart from values. `results` has an argument's place where it returns that argument."""

    results: object
    resized: dict


class _Place(NamedTuple):
    number: int


_outcomes = {}


def _mapped(change, value, kind=torch.Tensor):
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(change, item, kind) for item in value])
    return {key: _mapped(change, item, kind) for key, item in value.items()} if type(value) is dict else value


def _tensors_in(value):
    found = []
    _mapped(found.append, value)
    return found


def _layout_of(tensor):
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _zeros_like(tensor):
    """Zero is a valid index into anything."""
    if tensor.is_cpu:
        return tensor.clone()
    flat = torch.zeros(memory.span_of(tensor.shape, tensor.stride()), dtype=tensor.dtype, device=_CPU)
    return flat.as_strided(tensor.shape, tensor.stride())


def _outcome_of(kernel, call, seed):
    """Runs a call whose tensors are on the CPU, and returns the outcome and the results."""
    tensors = _tensors_in(call)
    shapes, places = [each.shape for each in tensors], {id(each): place for place, each in enumerate(tensors)}
    with randomness.seeded(seed):
        results = kernel(*call[0], **call[1])
    described = _mapped(lambda each: _Place(places[id(each)]) if id(each) in places else _layout_of(each), results)
    resized = {place: _layout_of(each) for place, each in enumerate(tensors) if each.shape != shapes[place]}
    return _Outcome(described, resized), results


def _foreseen(func, kernel, call, seed):
    """The outcome on zeros, or None if it depends on the values. Such a call waits for its stream, as on CUDA."""
    if placement.stem_of(func) == "index":
        if any(each.dtype in _MASKS for each in _tensors_in(call[0][1])):
            return None
    elif _NEED_VALUES.intersection(func.tags) and call[1].get("output_size") is None:
        return None
    key = func, repr(_mapped(_layout_of, call)), torch.get_default_dtype()
    if key not in _outcomes:
        _outcomes[key] = None
        with contextlib.suppress(Exception):  # The real values decide whether it is an error.
            _outcomes[key] = _outcome_of(kernel, _mapped(_zeros_like, call), seed)[0]
    return _outcomes[key]


@functools.cache
def _names_of(func):
    """Those of all the arguments, and of those that are written."""
    arguments = func._schema.arguments
    return [each.name for each in arguments], {each.name for each in arguments if each.is_write}


def _taking_numbers(func, kernel, args):
    """PyTorch's number in a tensor's place reaches Python as a number, which only some overloads take back."""
    pairs = zip(func._schema.arguments, args, strict=False)
    has_number = any(
        isinstance(value, int | float) and isinstance(each.type, torch.TensorType) for each, value in pairs
    )
    is_refused = has_number and not torch._C._should_allow_numbers_as_tensors(func.overloadpacket.__name__)
    return func.overloadpacket if is_refused else kernel


def _with_indices_beside(table, indices, *rest):
    return table, indices if table.is_cpu else _mapped(lambda each: each.to(table.device), indices), *rest


def _on_host(tensor):
    """A number's value is taken at the launch."""
    return tensor.clone() if tensor.is_cpu else memory.on_host(tensor)


def _fill(targets, results):
    for target, values in zip(targets, _tensors_in(results), strict=True):
        if target is not None:
            target.copy_(values)


def launch(func, kernel, *args, **kwargs):
    """`kernel` does on CPU tensors what `func` does."""
    with exclusive():
        if placement.stem_of(func) in placement.INDEXING:
            args = _with_indices_beside(*args)
        kernel, (names, written_names) = _taking_numbers(func, kernel, args), _names_of(func)
        pairs = (*zip(names, args, strict=False), *kwargs.items())
        named = [(name, tensor) for name, value in pairs for tensor in _tensors_in(value)]
        if any(isinstance(value, torch.Generator) for _, value in pairs):
            raise RuntimeError(f"Expected a '{streams.TYPE}' device type for generator but found 'cpu'")
        device = placement.common_device(func, named) if named else kwargs["device"]
        call = args, kwargs | {"device": _CPU} if "device" in kwargs else kwargs
        stream, tensors = streams.current_stream(device), [tensor for _, tensor in named]
        seed = randomness.next_seed(device) if torch.Tag.nondeterministic_seeded in func.tags else None

        outcome = _foreseen(func, kernel, call, seed)
        waits = outcome is None
        if waits:
            stream.synchronize()
            outcome, _ = _outcome_of(kernel, _mapped(lambda each: _on_host(each).clone(), call), seed)
        for place, layout in outcome.resized.items():
            tensors[place].resize_(layout.shape).as_strided_(layout.shape, layout.strides)
        new = []

        def result_for(described):
            is_new = isinstance(described, _Layout)
            new.append(memory.allocate(*described, device) if is_new else None)
            return new[-1] if is_new else tensors[described.number]

        results = _mapped(result_for, outcome.results, (_Layout, _Place))
        targets, (host_args, host_kwargs) = _mapped(memory.on_host, new), _mapped(_on_host, call)

        def work():
            with randomness.seeded(seed):
                _fill(targets, kernel(*host_args, **host_kwargs))

        written = [tensor for name, tensor in named if name in written_names] + _tensors_in(new)
        memory.launch(stream, func, work, [each for each in tensors if not each.is_cpu], written)
        if waits:
            stream.synchronize()
        return results
