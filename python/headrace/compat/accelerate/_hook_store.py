"""Tensors that hooks have taken out of a model, and the store that serves them to its calls."""

import copy
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from headrace._native import buffer, engine, engine_dtype
from headrace.compat.accelerate.utils.offload import OffloadedWeightsLoader, PrefixedDataset
from headrace.compat.accelerate.utils.tensors import check_shape, in_role_of
from headrace.errors import ArgumentError
from headrace.origins import Origin
from headrace.streaming.cells import Cell, new_id
from headrace.streaming.handle import Handle
from headrace.streaming.pipeline import Pipeline, device_argument
from headrace.streaming.views import CellView

WeightsMap = Mapping[str, torch.Tensor]

# A smaller ring cannot keep a disk busy.
_AMPLE_BUDGET = 64 << 20
_SPARE_BYTES = 1 << 20


class HookStore:
    """One store for the hooks that were attached together. Like accelerate, it has room for their largest module."""

    def __init__(self, module_bytes: Iterable[int], device_bytes: Iterable[int] = ()) -> None:
        """The first are each module's `bytes_of`, and the second its `room_on_device`."""
        sizes, rooms = list(module_bytes), list(device_bytes)
        largest = max(sizes, default=0)
        self._budget = max(largest + largest // 4 + _SPARE_BYTES, min(_AMPLE_BUDGET, sum(sizes) // 8))
        self._device_budget = max(_SPARE_BYTES, *rooms, min(_AMPLE_BUDGET, sum(rooms) // 8))
        self._store: engine.WeightStore | None = None
        self.pipelines: dict[torch.device, Pipeline] = {}
        self.offloaded = WeakIdKeyDictionary()  # The keys are the model's tensors, so hooks share what is tied.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def store(self) -> engine.WeightStore:
        self._store = self._store or engine.WeightStore(self._budget)
        return self._store

    def make_room_on_devices(self, module_bytes: int) -> None:
        """A module may have been cast to a wider dtype since it was offloaded. Later loans then get new pipelines."""
        if module_bytes > self._device_budget:
            self._device_budget, self.pipelines = module_bytes, {}

    def on_device(self, handle: CellView, device: torch.device) -> CellView:
        """The same values, streamed to a device."""
        device, cell = device_argument(device), handle._cell
        if device not in self.pipelines:
            self.pipelines[device] = Pipeline(device, self._device_budget)
        twin = Cell(cell.store, cell.current_weight(), cell.record, self.pipelines[device])
        return Handle.make(new_id(twin), twin, handle._sizes, handle._strides, handle._offset, handle._dtype)

    def handle(self, name: str, source: torch.Tensor | Origin, dtype: torch.dtype) -> torch.Tensor | None:
        """A handle that uses the values where they are, or None if the engine cannot."""
        if isinstance(source, CellView):
            return source._forked(dtype) if source._holds_exactly() or source.dtype == dtype else None
        if isinstance(source, torch.Tensor):
            ordinary = (
                type(source) in (torch.Tensor, torch.nn.Parameter) and source.is_cpu and source.is_floating_point()
            )
            if not (ordinary and source.layout == torch.strided and source.is_contiguous() and source.numel()):
                return None
            memory = [engine.memory_extent(buffer(source.detach()))]
            source = Origin.in_place(source.shape, engine.StorageFormat(engine_dtype(source.dtype)), memory)
        rest = source.at_rest
        if rest.record is None or not engine.can_cast(rest.format.dtype, engine_dtype(dtype)):
            return None
        use = engine.guess_use(name, rest.shape)
        layout = engine.WeightLayout(name, rest.shape, rest.format, use, engine_dtype(dtype))
        handle = Handle.of_cell(Cell(self.store, self.store.add(layout, rest.record), rest.record, None), dtype)
        return handle._viewed(source.shape, source.viewed.strides, 0) if source.viewed else handle


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """The tensors' size, counted in float32 at least, since a later cast may ask for that."""
    return sum(tensor.numel() * max(4, tensor.element_size()) for tensor in tensors)


def room_on_device(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> int:
    """What accelerate's device maps reserve for these tensors of a module: their size in their own dtypes.

    A module that may need them whole also gets room for the rows that are on their way, which may rest in float64.
    """
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    row_bytes = 8 * max((tensor.shape[1:].numel() for tensor in tensors.values()), default=0)
    if type(module) in (torch.nn.Linear, torch.nn.Embedding) and tensors.keys() <= {"weight", "bias"}:
        return max(size, 4 * row_bytes)
    return size + size // 16 + row_bytes + _SPARE_BYTES // 8


def _unwrapped(weights: WeightsMap, key: str) -> tuple[WeightsMap, str]:
    while isinstance(weights, PrefixedDataset):
        key, weights = weights.prefix + key, weights.dataset
    return weights, key


def peek(weights: WeightsMap, key: str) -> torch.Tensor | Origin | None:
    """What stands behind a key, if that can be known without reading it."""
    weights, key = _unwrapped(weights, key)
    if isinstance(weights, OffloadedWeightsLoader):
        return peek(weights.state_dict, key) if key in weights.state_dict else weights.origin(key)
    return weights[key] if isinstance(weights, dict) else None


def check_source(weights: WeightsMap, key: str, tensor: torch.Tensor) -> None:
    source = peek(weights, key) if key in weights else tensor.to("meta")
    name = _unwrapped(weights, key)[1]
    if isinstance(source, torch.Tensor) and source.is_meta:
        raise ArgumentError(f"There are no values for {name!r}. Load the model's weights before offloading it.")
    if source is not None:
        check_shape(name, tensor, source.shape)


class Offloaded:
    """One tensor that shows as `meta` between calls, under all its names."""

    def __init__(self, hook_store: HookStore, weights: WeightsMap, key: str, tensor: torch.Tensor) -> None:
        self._hook_store, (self._weights, self._key) = hook_store, _unwrapped(weights, key)
        self.placeholder = tensor if tensor.is_meta else in_role_of(tensor, torch.empty_like(tensor, device="meta"))
        self._source: Any = None
        self._on_cpu: torch.Tensor | None = None
        self._copies: dict[torch.device, tuple[torch.Tensor, int]] = {}
        self._restored: Any = lambda: None
        if isinstance(tensor, torch.nn.Parameter):
            # The handle is made now, so that the store's first guess at the order is the model's own.
            self._cpu_tensor(self.placeholder)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        twin._weights, twin.placeholder = copy.deepcopy((self._weights, self.placeholder), memo)
        twin._copies, twin._restored = {}, lambda: None
        # A handle to memory is made anew, for the copy's memory. One to a file may have been edited since.
        twin._on_cpu = copy.deepcopy(self._on_cpu, memo) if isinstance(self._source, Origin) else None
        return twin

    def is_free_to_lend(self, device: torch.device) -> bool:
        return self._on_cpu is not None and (device.type == "cpu" or isinstance(self._on_cpu, CellView))

    def _cpu_tensor(self, placeholder: torch.Tensor) -> torch.Tensor | None:
        """A handle for a parameter. A buffer is read once and kept, since a call may update it."""
        source, kept = peek(self._weights, self._key), self._on_cpu
        if source is None:
            return None
        if kept is None or source is not self._source or kept.dtype != placeholder.dtype:
            is_parameter = isinstance(placeholder, torch.nn.Parameter)
            with torch.inference_mode(False):
                kept = self._hook_store.handle(self._key, source, placeholder.dtype) if is_parameter else None
                if kept is None:
                    kept = (source.read() if isinstance(source, Origin) else source.detach()).to(
                        "cpu", placeholder.dtype
                    )
                kept = in_role_of(placeholder, kept)
            self._source, self._on_cpu = source, kept
        if kept.requires_grad != placeholder.requires_grad:
            kept.requires_grad = placeholder.requires_grad
        return kept

    def on_cpu(self, placeholder: torch.Tensor) -> torch.Tensor:
        kept = self._cpu_tensor(placeholder)
        return self.values(placeholder) if kept is None else kept

    def values(self, placeholder: torch.Tensor) -> torch.Tensor:
        kept = self._cpu_tensor(placeholder)
        if isinstance(kept, CellView):
            # An unedited handle to a tensor in memory need not be copied.
            in_memory = type(self._source) in (torch.Tensor, torch.nn.Parameter) and kept._cell.record is not None
            kept = self._source if in_memory else kept._values()
        return (self._weights[self._key] if kept is None else kept).detach().to(placeholder.dtype)

    def lend(self, placeholder: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Returns the values on a device. Borrowers whose loans overlap get the same tensor."""
        tensor, users = self._copies.get(device, (None, 0))
        if tensor is None and device.type == "cpu":
            tensor = self._cpu_tensor(placeholder)
        elif tensor is None and isinstance(kept := self._cpu_tensor(placeholder), CellView):
            with torch.inference_mode(False):
                tensor = in_role_of(placeholder, self._hook_store.on_device(kept, device))
        if tensor is None:
            tensor = in_role_of(placeholder, self.values(placeholder).to(device))
        self._copies[device] = (tensor, users + 1)
        return tensor

    def take_back(self, device: torch.device, held: torch.Tensor) -> None:
        """Ends one loan. `held` is what the module has in the tensor's place by now, and its edits are kept."""
        tensor, users = self._copies.pop(device)
        if users > 1:
            self._copies[device] = (tensor, users - 1)
        kept = self._on_cpu
        if isinstance(held, CellView) and isinstance(kept, CellView) and held._cell.shape == kept._cell.shape:
            kept._cell.follow(held._cell)
        elif kept is not None and held is not kept and not held.is_meta and not isinstance(kept, torch.nn.Parameter):
            self._on_cpu = held.detach().cpu()

    def restore(self, placeholder: torch.Tensor, device: torch.device) -> torch.Tensor:
        tensor = self._restored()
        if tensor is None or tensor.device != device:
            streamed = isinstance(self._source, CellView) and self._on_cpu is not None and device.type == "cpu"
            tensor = self._on_cpu if streamed else in_role_of(placeholder, self.values(placeholder).to(device))
            self._restored = weakref.ref(tensor)
        return tensor  # type: ignore[no-any-return]
