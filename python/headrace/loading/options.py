"""The arguments of transformers' and diffusers' `from_pretrained`, as headrace's own."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.errors import ArgumentError, UnknownArgumentError
from headrace.loading.hub import Source
from headrace.streaming.devices import CPU, device_argument

_ONE_DEVICE = "headrace computes each model on one device. Leave it out."
_NO_KERNELS = "headrace has its own kernels for weights. Leave it out."
# Each is refused unless it is None or false.
_REFUSED = {
    "quantization_config": "Quantized checkpoints need none. To quantize while loading, pass storage_dtype='int4'.",
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "Pass storage_dtype='int4' or 'int8'."),
    "state_dict": "Its weights are in memory already. Build the model, and give both to headrace.stream.",
    "force_download": "Files that are in use are never replaced. Delete the model from the Hub's cache first.",
    "proxies": "Set HTTPS_PROXY in the environment.",
    "use_flashpack": "That format is not read. Use the safetensors files.",
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config", "parallel_config"), _ONE_DEVICE),
    **dict.fromkeys(("use_kernels", "kernel_config", "kernels_mode", "allow_all_kernels"), _NO_KERNELS),
    "fusion_config": _NO_KERNELS,
}
# These say how the libraries themselves read, move or report weights, and change nothing in the result.
_WITHOUT_EFFECT = {
    *("low_cpu_mem_usage", "offload_state_dict", "offload_buffers", "disable_mmap", "weights_only", "flashpack_kwargs"),
    *("resume_download", "mirror", "tqdm_class", "from_tf", "from_flax"),
    *("_fast_init", "_from_auto", "_from_pipeline", "_commit_hash"),
}
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclasses.dataclass
class Request:
    """What is asked of the model itself, apart from where its weights rest."""

    model_class: Any = None
    config: Any = None  # A configuration, or the name or folder of one, in place of the model's own.
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)  # For the configuration, else the constructor.
    model_arguments: tuple[Any, ...] = ()
    generation_config: Any = None
    key_mapping: dict[str, str] | None = None
    ignore_mismatched_sizes: bool = False
    use_safetensors: bool | None = None
    output_loading_info: bool = False
    adapter_name: str = "default"
    adapter_kwargs: dict[str, Any] | None = None
    code_revision: str | None = None
    sees_images: bool = False  # For a model that generates text: it will be given pictures.
    is_from_pretrained: bool = False  # The class's own method has been called, and the program knows nothing of ours.

    @staticmethod
    def of(options: Mapping[str, Any], model_class: Any) -> "Request":
        """`options` are what `place` has left."""
        check_honoured(options)
        rest = {name: value for name, value in options.items() if name not in _REFUSED and name not in _WITHOUT_EFFECT}
        named = {name: rest.pop(name) for name in _REQUESTED if name in rest}
        return Request(model_class, overrides=rest, **{name: x for name, x in named.items() if x is not None})

    def adapter_for(self, source: Source) -> Path | None:
        """The adapter's folder, if an Auto class has found it and put its base model in its place."""
        given = self.adapter_kwargs or {}
        if given.get("_adapter_model_path") is None:
            return None
        where = {"name": given["_adapter_model_path"], "subfolder": given.get("subfolder"), "variant": None}
        return dataclasses.replace(source, revision=given.get("revision"), **where).folder()

    def check_format(self, is_pickle: bool, label: str) -> None:
        if self.use_safetensors is not None and bool(self.use_safetensors) == is_pickle:
            found = "only pickled weights" if is_pickle else "safetensors weights, which are always preferred"
            raise ArgumentError(
                f"use_safetensors={self.use_safetensors} cannot be honoured: {engine.printable(label)} has {found}. "
                "Leave it out."
            )


_REQUESTED = (
    *("config", "generation_config", "key_mapping", "ignore_mismatched_sizes", "use_safetensors"),
    *("output_loading_info", "adapter_name", "adapter_kwargs", "code_revision"),
)


def check_honoured(options: Mapping[str, Any]) -> None:
    for name, remedy in _REFUSED.items():
        if options.get(name) is not None and options[name] is not False:
            raise ArgumentError(f"{name}= cannot be honoured for a streamed model. {remedy}")


def unknown_arguments(names: Any, model_class: type) -> UnknownArgumentError:
    return UnknownArgumentError(
        f"Neither load, nor the configuration or the constructor of {model_class.__name__}, takes "
        f"{engine.list_names(sorted(names))}. Correct the name."
    )


def _device_of(device_map: Any, limits: Mapping[Any, Any] | None) -> torch.device:
    if isinstance(device_map, Mapping):
        devices = {device_argument(place) for place in device_map.values() if place != "disk"} - {CPU}
        if len(devices) > 1:
            raise ArgumentError(
                f"device_map names {len(devices)} accelerators, and a streamed model computes on one. Name only that."
            )
        return devices.pop() if devices else CPU
    if device_map not in _STRATEGIES:
        return device_argument(device_map)
    usual = device_argument(None)
    if limits is None or usual == CPU or usual in limits:
        return usual
    return next((device for device in limits if device != CPU), CPU)


def _limits_of(max_memory: Any) -> dict[torch.device, Any] | None:
    """As in accelerate, an accelerator that the machine lacks is left out."""
    if max_memory is None:
        return None
    if not isinstance(max_memory, Mapping):
        raise ArgumentError(f"max_memory is {max_memory!r}. Give a size for each device, as in {{'cpu': '8GB'}}.")
    count = torch.accelerator.device_count() if device_argument(None) != CPU else 0
    present = (place for place in max_memory if place != "disk" and not (isinstance(place, int) and place >= count))
    return {device_argument(place): max_memory[place] for place in present if max_memory[place] != 0}


def place(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the arguments that say where and in what a model computes out of `options`, and returns them as `load`'s.

    Those that were not given are left out.
    """
    device_map, limits = options.pop("device_map", None), _limits_of(options.pop("max_memory", None))
    found = {"dtype": options.pop("torch_dtype", None), "offload_dir": options.pop("offload_folder", None)}
    if device_map is not None or limits is not None:
        device = found["device"] = _device_of("auto" if device_map is None else device_map, limits)
        found["budget"] = (limits or {}).get(device)
        found["host_budget"] = None if device == CPU else (limits or {}).get(CPU)
    return {name: value for name, value in found.items() if value is not None}


def merged(own: dict[str, Any], placed: dict[str, Any]) -> dict[str, Any]:
    """`load`'s arguments, with what `place` has found. As in transformers, `dtype` wins over `torch_dtype`."""
    theirs = {"device": "device_map", "budget": "max_memory", "host_budget": "max_memory"}
    for name, other in theirs.items():
        if own.get(name) is None or name not in placed:
            continue
        if name != "device" or device_argument(own[name]) != placed[name]:
            raise ArgumentError(f"{name}= and {other}= both say where the weights go. Leave one of them out.")
    return own | {name: value for name, value in placed.items() if own.get(name) is None}
