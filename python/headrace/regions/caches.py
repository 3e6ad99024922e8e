"""Lets every block see its own layer of a KV cache in the same place, so that one graph serves them all.

Dynamo treats `layer_idx` as a variable here, and guards on its being equal to the view's. A block that reads another
layer's cache gets the real one, and so a graph of its own.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

# The attributes that Dynamo should never specialise on.
LAYER_INDEX_SOURCES = r".*\.layer_idx$"


class _OwnLayer:
    """Stands for the cache's list of layers."""

    def __init__(self, layers: list[Any], layer_idx: int) -> None:
        self.layers, self.layer_idx, self.own, self.count = layers, layer_idx, layers[layer_idx], len(layers)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) and index == self.layer_idx:
            return self.own
        return self.layers[index]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)


class _OwnFlag:
    """Stands for the dictionary that says which layers have their cross-attention cached."""

    def __init__(self, flags: dict[int, bool], layer_idx: int) -> None:
        self.flags, self.layer_idx, self.own = flags, layer_idx, flags.get(layer_idx, False)

    def get(self, index: int, default: Any = None) -> Any:
        return self.own if index == self.layer_idx else self.flags.get(index, default)

    __getitem__ = get

    def __setitem__(self, index: int, value: bool) -> None:
        if index == self.layer_idx:
            self.own = value
        else:
            self.flags[index] = value


def layer_index_of(block: torch.nn.Module) -> int | None:
    found = {module.__dict__.get("layer_idx") for module in block.modules()} - {None}
    return found.pop() if len(found) == 1 and all(type(index) is int for index in found) else None


def is_cache(value: Any) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


class CacheView:
    """`view` is a shallow copy of the cache, and `finish` brings back what a call did to it."""

    view: Any

    def __init__(self, cache: Any, layer_idx: int, layer_count: int) -> None:
        self.cache, self._parts = cache, list[CacheView]()
        state = dict(cache.__dict__)
        if isinstance(state.get("is_updated"), dict):
            state["is_updated"] = _OwnFlag(cache.is_updated, layer_idx)
            for name in ("self_attention_cache", "cross_attention_cache"):
                self._parts.append(CacheView(state[name], layer_idx, layer_count))
                state[name] = self._parts[-1].view
        elif isinstance(state.get("layers"), list) and not state.get("offloading"):
            # A cache that grows a layer at a time would look different to each block.
            while state.get("layer_class_to_replicate") and len(cache.layers) < layer_count:
                cache.layers.append(cache.layer_class_to_replicate())
            if 0 <= layer_idx < len(cache.layers):
                state["layers"] = _OwnLayer(cache.layers, layer_idx)
        self._before = state
        self.view = object.__new__(type(cache))
        self.view.__dict__.update(state)

    def finish(self) -> None:
        for part in self._parts:
            part.finish()
        for name, value in self.view.__dict__.items():
            if isinstance(value, _OwnFlag):
                value.flags[value.layer_idx] = value.own
            elif name not in self._before or value is not self._before[name]:
                self.cache.__dict__[name] = value
