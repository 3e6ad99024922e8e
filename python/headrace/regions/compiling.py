"""Finding a model's regions. Nothing here imports Dynamo until it is called."""

import dataclasses
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from headrace.errors import ArgumentError
from headrace.regions.caches import layer_index_of

Model = TypeVar("Model", bound=nn.Module)

# Alone, these run no faster compiled, and each would cost a run of the C++ compiler.
_SINGLE_OPERATIONS = (nn.Dropout, nn.Embedding, nn.Identity, nn.LayerNorm, nn.RMSNorm)


def is_repeated_blocks(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and len(module) > 0 and all(isinstance(m, type(module[0])) for m in module)


def _repeats(module: nn.Module) -> bool:
    """As `is_repeated_blocks`, but a Sequential or a ModuleDict of several equal blocks counts too."""
    children = list(module._modules.values()) if isinstance(module, nn.Sequential | nn.ModuleDict) else []
    return is_repeated_blocks(module) or (len(children) > 1 and len({type(child) for child in children}) == 1)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that a compiled region stands for. Any other module is returned as it is."""
    return module._orig_mod if hasattr(type(module), "_graphs") else module  # type: ignore[return-value]


def _rebound(value: Any, old: nn.Module, new: nn.Module) -> Any:
    """A hook's `forward` is bound to its module."""
    if isinstance(value, types.MethodType) and value.__self__ is old:
        return types.MethodType(value.__func__, new)
    if isinstance(value, types.MethodType) and getattr(value.__self__, "__dict__", None) == {"module": old}:
        return types.MethodType(value.__func__, type(value.__self__)(new))  # type: ignore[call-arg]
    if isinstance(value, functools.partial) and value.args and value.args[0] is old:
        partial = functools.partial(value.func, new, *value.args[1:], **value.keywords)
        partial.__dict__.update(value.__dict__)
        return partial
    return value


def _twin(module: nn.Module, changes: dict[str, Any]) -> nn.Module:
    """It shares the module's tensors and hooks."""
    twin = object.__new__(type(module))
    twin.__dict__.update({name: _rebound(value, module, twin) for name, value in module.__dict__.items()} | changes)
    return twin


def twin_with(module: nn.Module, changes_to: Callable[[nn.Module], dict[str, Any]]) -> nn.Module:
    """The module with other values for some attributes of its parts, which stay as they are. Regions stay compiled."""
    own = uncompiled(module)
    changes = changes_to(own)
    children = {name: child if child is None else twin_with(child, changes_to) for name, child in own._modules.items()}
    if not changes and all(children[name] is child for name, child in own._modules.items()):
        return module
    twin = _twin(own, changes | {"_modules": children})
    if own is module:
        return twin
    from headrace.regions.region import region_of

    region: Any = module
    return region_of(twin, region._graphs, region._layer_idx)


class Compiler:
    """One compilation of a model. Blocks of the same class share their graphs."""

    def __init__(self, model: nn.Module, options: dict[str, Any], as_accelerate: bool = False) -> None:
        from headrace.regions.graphs import missing_compiler

        if not isinstance(model, nn.Module):
            raise ArgumentError(f"Only a module has regions, not a {type(model).__name__}. Use torch.compile.")
        self._options, self._graphs = options, dict[type, Any]()
        self._repeats = is_repeated_blocks if as_accelerate else _repeats
        self._left_alone = () if as_accelerate else _SINGLE_OPERATIONS
        self._fallback = missing_compiler(options)
        if self._fallback:
            warnings.warn(f"The model runs without compilation, because {self._fallback}.", stacklevel=3)

    def _graphs_for(self, module: nn.Module) -> tuple[Any, int | None]:
        from headrace.regions.graphs import Graphs

        if type(module) not in self._graphs:
            self._graphs[type(module)] = Graphs(type(module).__name__, self._options, self._fallback)
        graphs, layer_idx = self._graphs[type(module)], layer_index_of(module)
        graphs.layer_count = max(graphs.layer_count, (layer_idx or 0) + 1)
        return graphs, layer_idx

    def in_place(self, module: nn.Module) -> nn.Module:
        graphs, layer_idx = self._graphs_for(module)
        module._compiled_call_impl = functools.partial(graphs.run, module, layer_idx)
        return module

    def as_region(self, module: nn.Module) -> nn.Module:
        from headrace.regions.region import region_of

        return region_of(module, *self._graphs_for(module))

    def walk(self, module: nn.Module, make: Callable[[nn.Module], nn.Module], is_block: bool = False) -> nn.Module:
        """The module with `make` applied to each region in it, copying those above a region that `make` replaced."""
        module = uncompiled(module)
        has_forward = type(module).forward is not nn.Module.forward or "forward" in module.__dict__
        if has_forward and (is_block or not any(map(self._repeats, module.modules()))):
            return module if type(module) in self._left_alone and not is_block else make(module)
        repeats = self._repeats(module)
        children = {
            name: None if child is None else self.walk(child, make, repeats) for name, child in module._modules.items()
        }
        if all(children[name] is child for name, child in module._modules.items()):
            return module
        return _twin(module, {"_modules": children})

    def blocks_or_whole(self, model: nn.Module) -> None:
        """Compiles in place: the blocks, or the whole if they are single layers, in which there is nothing to fuse."""
        lists = (module for module in model.modules() if self._repeats(module))
        if any(len(list(block.children())) > 1 for blocks in lists for block in blocks.children()):
            self.walk(model, self.in_place)
        else:
            self.in_place(model)

    def compiled(self, model: Model) -> Model:
        result: Any = self.walk(model, self.as_region, is_block=not any(map(self._repeats, model.modules())))
        if result is not model and uncompiled(result) is result:
            result.__dict__.setdefault("_orig_mod", model)
        return result  # type: ignore[no-any-return]


def compile_regions(model: Model, **compile_options: Any) -> Model:
    """A twin of the model that shares its weights, in which a repeated block is compiled once for all its copies.

    The options are `torch.compile`'s. The model itself stays as it was, and is the twin's `_orig_mod`.
    """
    return Compiler(model, compile_options).compiled(model)


@dataclasses.dataclass(frozen=True)
class RegionReport:
    """What became of the modules of one class."""

    name: str
    modules: list[str]
    calls: int  # The calls that went through the compiler. Nothing is compiled before the first.
    graphs: int
    breaks: list[str]  # Why a call is more than one graph.
    fallback: str | None  # Why some or all calls run without compilation.


def graphs_of(module: nn.Module) -> Any:
    if uncompiled(module) is not module:
        return module._graphs
    owner = getattr(getattr(module.__dict__.get("_compiled_call_impl"), "func", None), "__self__", None)
    return owner if hasattr(owner, "fallback") else None


def graphs_made(model: nn.Module) -> Callable[[], int]:
    """A function that counts the model's graphs. A call during which that grows has spent its time compiling."""
    all_graphs = set(filter(None, map(graphs_of, model.modules())))
    return lambda: sum(graphs.count for graphs in all_graphs)


def compile_report(model: nn.Module) -> list[RegionReport]:
    """Which regions of a model have compiled so far, into how many graphs, and why any have not."""
    paths: dict[Any, list[str]] = {}
    for path, module in model.named_modules():
        if (graphs := graphs_of(module)) is not None:
            paths.setdefault(graphs, []).append(path)
    return [RegionReport(g.name, names, g.calls, g.count, list(g.breaks), g.fallback) for g, names in paths.items()]
