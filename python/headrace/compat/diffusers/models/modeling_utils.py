"""The base class of models that save and load as diffusers' do."""

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch

from headrace._native import DTypeLike, PathLike, Size, dtype_argument, engine, path_argument
from headrace.checkpoints.reading import open_checkpoint
from headrace.checkpoints.stored import Stored
from headrace.checkpoints.writing import as_stored, split_ties, write
from headrace.compat.accelerate.big_modeling import AUTOMATIC_MAPS, load_and_dispatch
from headrace.compat.accelerate.utils.loading import place
from headrace.compat.diffusers.configuration_utils import ConfigMixin
from headrace.compat.diffusers.utils import _add_variant, constants
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading.conventions import DiffusersConventions
from headrace.loading.files import for_ordinary_layers, read_json_object
from headrace.loading.filling import offer_to, set_extra_state
from headrace.loading.hub import Source
from headrace.loading.matching import match
from headrace.loading.originals import original_dtype, remember_original
from headrace.loading.saving import save
from headrace.regions.compiling import Compiler
from headrace.streaming.empty import init_empty_weights
from headrace.streaming.loans import state_with_values

_SOURCE_OPTIONS = ("variant", "subfolder", "revision", "token", "cache_dir", "local_files_only")


def _open_weights(folder: Path, variant: str | None, use_safetensors: bool | None) -> Stored:
    names = [name for name in os.listdir(folder) if use_safetensors in (None, ".safetensors" in name)]
    try:
        entry = engine.choose_checkpoint(folder, names, variant or "", engine.DIFFUSERS_STEM)
    except CheckpointError as error:
        wanted = _add_variant(
            constants.SAFETENSORS_WEIGHTS_NAME if use_safetensors else constants.WEIGHTS_NAME, variant
        )
        sentence = engine.printable(f"Error no file named {wanted} found in directory {folder}.")
        raise CheckpointError(f"{sentence} {error}") from None
    if variant and entry.path.name.endswith(f".{variant}.index.json"):
        warnings.warn(f"{entry.path} is named in the old way. Save the model again.", FutureWarning, stacklevel=3)
    return open_checkpoint(entry.path)


class ModelMixin(torch.nn.Module):
    config_name = constants.CONFIG_NAME
    _keep_in_fp32_modules: list[str] | None = None
    _no_split_modules: list[str] | None = None
    _repeated_blocks: list[str] = []
    _skip_keys: list[str] | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return ConfigMixin.__getattr__(self, name)  # type: ignore[arg-type]

    @property
    def device(self) -> torch.device:
        """The device on which the model computes, even if its first weights are offloaded."""
        if (device := getattr(self.__dict__.get("_hf_hook"), "execution_device", None)) is not None:
            return torch.device(device)
        return next((tensor.device for tensor in (*self.parameters(), *self.buffers())), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first floating-point parameter that is not kept in float32."""
        kept = DiffusersConventions(self).is_kept_wide
        floats = [pair for pair in (*self.named_parameters(), *self.named_buffers()) if pair[1].is_floating_point()]
        return next((tensor.dtype for name, tensor in floats if not kept(name)), torch.float32)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        tables = {id(m.weight) for m in self.modules() if exclude_embeddings and isinstance(m, torch.nn.Embedding)}
        return sum(
            p.numel() for p in self.parameters() if id(p) not in tables and (p.requires_grad or not only_trainable)
        )

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Leaves `_keep_in_fp32_modules` in float32."""
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if dtype is None or not self._keep_in_fp32_modules:
            return super().to(*args, **kwargs)
        kept = DiffusersConventions(self).is_kept_wide
        named = (*self.named_parameters(), *self.named_buffers())
        wide = {id(part) for name, tensor in named if kept(name) for part in (tensor, tensor.grad) if part is not None}

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            cast = dtype if tensor.is_floating_point() and id(tensor) not in wide else None
            layout = memory_format if tensor.dim() in (4, 5) else None
            return tensor.to(device, cast, non_blocking, memory_format=layout or torch.preserve_format)

        return self._apply(convert)  # type: ignore[no-any-return]

    def compile_repeated_blocks(self, **compile_kwargs: Any) -> None:
        """Compiles in place the modules whose class is named in `_repeated_blocks`."""
        blocks = [module for module in self.modules() if type(module).__name__ in self._repeated_blocks]
        if not blocks:
            raise ArgumentError(
                f"{type(self).__name__} has no module of the classes in `_repeated_blocks`, {self._repeated_blocks}. "
                "List the class names of its repeated blocks there."
            )
        compiler = Compiler(self, compile_kwargs)
        for block in blocks:
            compiler.in_place(block)

    def save_pretrained(
        self,
        save_directory: PathLike,
        is_main_process: bool = True,
        save_function: Callable[..., Any] | None = None,
        safe_serialization: bool = True,
        variant: str | None = None,
        max_shard_size: Size = "10GB",
    ) -> None:
        """A crash leaves the old checkpoint or the new one, whole. A pickle is written as one file."""
        if not is_main_process:
            return
        if not safe_serialization:
            return self._save_pickle(path_argument(save_directory), save_function or torch.save, variant)
        if original_dtype(self) and self.config_name == constants.CONFIG_NAME:
            return save(self, save_directory, max_shard_size=max_shard_size, variant=variant)
        tensors, ties = split_ties(state_with_values(self))
        config = {self.config_name: self.to_json_string()}
        write(save_directory, as_stored(tensors), max_shard_size, variant, engine.DIFFUSERS_STEM, ties, config)

    def _save_pickle(self, folder: Path, save_function: Callable[..., Any], variant: str | None) -> None:
        name = _add_variant(constants.WEIGHTS_NAME, variant)
        for rival in (
            constants.SAFETENSORS_WEIGHTS_NAME,
            constants.SAFE_WEIGHTS_INDEX_NAME,
            constants.WEIGHTS_INDEX_NAME,
        ):
            if (path := folder / _add_variant(rival, variant)).exists():
                raise CheckpointError(f"{path} would be loaded in place of {name}. Remove it, or use another folder.")
        self.save_config(folder)
        aside = folder / f".{name}.{os.getpid()}"
        try:
            save_function(state_with_values(self), aside)
            with aside.open("rb") as file:
                os.fsync(file.fileno())
            aside.replace(folder / name)
        finally:
            aside.unlink(missing_ok=True)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        *,
        torch_dtype: DTypeLike | None = None,
        dtype: DTypeLike | None = None,
        low_cpu_mem_usage: bool = True,
        use_safetensors: bool | None = None,
        device_map: Any = None,
        max_memory: dict[int | str, Any] | None = None,
        offload_folder: PathLike | None = None,
        **kwargs: Any,
    ) -> Self:
        """Further keywords say where the model is (`variant`, `subfolder`, …), or override its configuration."""
        if cls._keep_in_fp32_modules and not low_cpu_mem_usage:
            raise ArgumentError(f"{cls.__name__} keeps some modules in float32. Load it with low_cpu_mem_usage=True.")
        if device_map in AUTOMATIC_MAPS and cls._no_split_modules is None:
            raise ArgumentError(
                f"device_map={device_map!r} must know which blocks to keep whole. Set _no_split_modules."
            )
        if device_map not in (None, *AUTOMATIC_MAPS) and not isinstance(device_map, dict):
            device_map = {"": device_map}
        source = Source(pretrained_model_name_or_path, **{k: kwargs.pop(k) for k in _SOURCE_OPTIONS if k in kwargs})
        folder = source.folder()
        engine.check_quantization(folder)
        stored = _open_weights(folder, source.variant, use_safetensors)
        config = read_json_object(stored.pending_files.get(cls.config_name, folder / cls.config_name))
        plain = for_ordinary_layers(config, stored.declared)
        with init_empty_weights() if low_cpu_mem_usage else contextlib.nullcontext():
            model: Self = cls.from_config(plain, **kwargs)  # type: ignore[attr-defined]
        model.register_to_config(_name_or_path=os.fspath(pretrained_model_name_or_path))
        asked = dtype or torch_dtype
        conventions = DiffusersConventions(model)
        # diffusers runs pre-hooks only on a model that was built with values, and post-hooks never.
        offer = offer_to(conventions, stored, str(folder), runs_hooks=not low_cpu_mem_usage)
        pairing = match(conventions, offer, dtype_argument(asked) if asked else None)
        pairing.check(allow_missing=None)
        pairing.warn()
        slots = pairing.slots
        if device_map is None:
            threads = constants.DEFAULT_HF_PARALLEL_LOADING_WORKERS if constants.HF_ENABLE_PARALLEL_LOADING else 1
            place(model, slots, None, None, False, threads)
        else:
            blocks = cls._no_split_modules
            load_and_dispatch(model, slots, device_map, max_memory, blocks, offload_folder, skip_keys=cls._skip_keys)
        set_extra_state(model, offer)
        remember_original(model, offer, slots, is_complete=True)
        return model.eval()
