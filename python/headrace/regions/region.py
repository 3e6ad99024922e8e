"""A module as its compiled twin."""

import functools
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule

from headrace.regions.graphs import Graphs


class Region(torch.nn.Module):
    """Of the module's own class, and with the very same `__dict__`: only calling it differs.

    So its state keys are the module's, it indexes if that does, and changes to either show in both.
    """

    __slots__ = ("_graphs", "_layer_idx", "_orig_mod")
    _graphs: Graphs
    _layer_idx: int | None
    _orig_mod: torch.nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._graphs.run(self._orig_mod, self._layer_idx, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return region_of, (self._orig_mod, self._graphs, self._layer_idx)


# Other code knows a compiled module by this base class. Its forwarding of attributes is not needed here, and is undone.
_Marker = type(
    "_Marker",
    (OptimizedModule,),
    {
        name: getattr(torch.nn.Module, name, None)
        for name in vars(OptimizedModule)
        if name not in ("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__")
    },
)


@functools.cache
def _region_class(own: type) -> type:
    namespace: dict[str, Any] = {"__module__": own.__module__}
    if not hasattr(own, "__len__"):
        namespace["__bool__"] = lambda self: True
    made: Any = type(own.__name__, (Region, *(() if own is torch.nn.Module else (own,)), _Marker), namespace)
    made.forward = functools.wraps(own.forward)(lambda self, *args, **kwargs: self(*args, **kwargs))  # type: ignore[attr-defined]
    return made  # type: ignore[no-any-return]


def region_of(module: torch.nn.Module, graphs: Graphs, layer_idx: int | None) -> Region:
    region: Region = object.__new__(_region_class(type(module)))  # type: ignore[arg-type]
    for name, value in {
        "__dict__": module.__dict__,
        "_orig_mod": module,
        "_graphs": graphs,
        "_layer_idx": layer_idx,
    }.items():
        object.__setattr__(region, name, value)
    return region
