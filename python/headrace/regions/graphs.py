"""The compiled code that the blocks of one class share."""

import contextlib
import functools
import platform
import subprocess
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch._dynamo
from torch._C import _is_tracing
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.utils import counters
from torch.compiler import is_dynamo_compiling
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from headrace._source_digest import source_digest
from headrace.regions.caches import LAYER_INDEX_SOURCES, CacheView, is_cache
from headrace.streaming.loans import EndingLoans, lenders_in

# Prompts and single tokens, with and without masks and gradients, soon pass Dynamo's own limit of 8.
_MOST_GRAPHS = 32


# What `_call` returns in place of running a block for which there is no graph yet.
_NO_GRAPH = object()


def _call(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], if_no_graph: Any) -> Any:
    if not is_dynamo_compiling() and if_no_graph is not None:
        return if_no_graph
    return module._call_impl(*args, **kwargs)


def _uses_inductor(options: dict[str, Any]) -> bool:
    return options.get("backend") in (None, "inductor")


def missing_compiler(options: dict[str, Any]) -> str | None:
    """Why Inductor cannot work on this machine, if it is asked for and cannot."""
    if not _uses_inductor(options):
        return None
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return "there is no C++ compiler (install g++, or name one in CXX)"
    return None


@functools.cache
def skip_processor_trial() -> None:
    """Skips Inductor's test of the vector instructions, a fifth of a first call. Recent compilers pass it on x86."""
    from torch._inductor import config, cpp_builder, cpu_vec_isa

    version = subprocess.run([cpp_builder.get_cpp_compiler(), "-dumpversion"], capture_output=True, text=True).stdout
    major = version.strip().partition(".")[0]
    if platform.machine() == "x86_64" and major.isdecimal() and int(major) >= 12 and config.cpp.vec_isa_ok is None:
        with config.patch({"cpp.vec_isa_ok": True}):
            cpu_vec_isa.pick_vec_isa()


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    """For the time of compiling, on top of the user's own settings."""
    dynamo: Any = torch._dynamo.config
    compiler: Any = torch.compiler.config
    limit = _MOST_GRAPHS if dynamo.recompile_limit == 8 else dynamo.recompile_limit
    sources = ",".join(filter(None, (compiler.dynamic_sources, LAYER_INDEX_SOURCES)))
    tag = f"{compiler.cache_key_tag} headrace {source_digest()}"
    # Blocks share graphs, so without guards on hooks one block's hook would run for all of them or for none.
    with (
        dynamo.patch(allow_unspec_int_on_nn_module=True, skip_nnmodule_hook_guards=False, recompile_limit=limit),
        compiler.patch(dynamic_sources=sources, cache_key_tag=tag),
    ):
        yield


def _compile(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """`torch.compile`, with `_settings` around Dynamo's callback. That is called only for a frame with no graph."""
    context = getattr(torch.compile(torch.nn.Identity(), **options), "dynamo_ctx", None)
    if context is None:  # Compiling is disabled.
        return function
    context.callback = _settings()(context.callback)
    return context(function)  # type: ignore[no-any-return]


def _is_plain_call() -> bool:
    """Whether the wrapper that `torch.compile` makes would do no more than look for a graph and run it."""
    stance = eval_frame._stance
    return stance.stance == "default" and stance.backend is None and not (is_fx_symbolic_tracing() or _is_tracing())


def _first_lines(now: Counter[str], before: Counter[str]) -> list[str]:
    return [str(reason).strip().partition("\n")[0] for reason in now - before]


class Graphs:
    def __init__(self, name: str, options: dict[str, Any], fallback: str | None = None) -> None:
        self.name, self.options, self.fallback = name, options, fallback
        self.calls, self.count, self.layer_count = 0, 0, 0
        self.breaks: list[str] = []
        self._runs_eagerly = fallback is not None
        if _uses_inductor(options) and fallback is None:
            skip_processor_trial()
        # Dynamo keeps graphs, and counts them against its limit, by code object.
        code = _call.__code__.replace(co_name=name, co_qualname=name)
        names = {"__name__": __name__, "__builtins__": __builtins__, "is_dynamo_compiling": is_dynamo_compiling}
        self._function = types.FunctionType(code, names)
        self._compiled = _compile(self._function, options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        return Graphs, (self.name, self.options, self.fallback), {"layer_count": self.layer_count}

    def run(self, module: torch.nn.Module, layer_idx: int | None, /, *args: Any, **kwargs: Any) -> Any:
        if self._runs_eagerly or torch.compiler.is_compiling():
            return module._call_impl(*args, **kwargs)
        views = {}
        if layer_idx is not None:
            views = {id(v): CacheView(v, layer_idx, self.layer_count) for v in (*args, *kwargs.values()) if is_cache(v)}
        if views:
            args = tuple(views[id(value)].view if id(value) in views else value for value in args)
            kwargs = {key: views[id(value)].view if id(value) in views else value for key, value in kwargs.items()}
        with EndingLoans():
            for lender, owner in lenders_in(module):
                lender.begin_loan(owner)
            output = self._run_compiled(module, args, kwargs)
        for each in views.values():
            each.finish()
            if type(output) is tuple:
                output = tuple(each.cache if item is each.view else item for item in output)
        return output

    def _run_compiled(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        # After a break, the rest of a call may need compiling though its start does not.
        if self.count and not self.breaks and self.fallback is None and _is_plain_call():
            before = set_eval_frame(False)  # Dynamo then runs the graphs whose guards hold, and compiles nothing.
            try:
                output = self._function(module, args, kwargs, _NO_GRAPH)
            finally:
                set_eval_frame(before)
            if output is not _NO_GRAPH:
                return output
        return self._compile_and_run(module, args, kwargs)

    def _compile_and_run(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graphs, frames = counters["stats"]["unique_graphs"], counters["frames"]["total"]
        breaks, refusals = counters["graph_break"].copy(), counters["unimplemented"].copy()
        try:
            # Some stances put a callback of their own in the place of ours.
            with contextlib.nullcontext() if _is_plain_call() else _settings():
                return self._compiled(module, args, kwargs, None)
        finally:
            self.count += max(0, counters["stats"]["unique_graphs"] - graphs)
            if counters["frames"]["total"] != frames:
                self._note(
                    _first_lines(counters["graph_break"], breaks), _first_lines(counters["unimplemented"], refusals)
                )

    def _note(self, breaks: list[str], refusals: list[str]) -> None:
        self.breaks += [reason for reason in dict.fromkeys(breaks) if reason not in self.breaks]
        if self.fallback is None and (refusals or self.count == 0):
            self.fallback = next(iter(refusals + breaks), "Dynamo found nothing to compile")
            if refusals or breaks:
                warnings.warn(f"Some calls of {self.name} run without compilation: {self.fallback}", stacklevel=2)
