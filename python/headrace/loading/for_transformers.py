"""Building transformers' models, and resolving their checkpoints' names as transformers does."""

import copy
import functools
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading

from headrace._native import engine
from headrace.checkpoints.contents import is_persistent
from headrace.errors import ArgumentError, CheckpointError, describe
from headrace.loading import finishing
from headrace.loading.conventions import Conventions, Tensors
from headrace.loading.converters import Conversion, reverted
from headrace.loading.files import read_json_object
from headrace.loading.generating import own_generation_config
from headrace.origins import Origin
from headrace.streaming.empty import init_empty_weights

# Buffers that older releases saved, and that models now compute.
_ONCE_SAVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    architecture = (config.architectures or [""])[0]
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    for auto_class, reference in remote.items():
        if auto_class.startswith("AutoModel") and str(reference).endswith(f".{architecture}"):
            return getattr(transformers, auto_class)
    found = getattr(transformers, architecture, None) if architecture else None
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    return _generating_class(config) if "LMHead" in architecture else transformers.AutoModel


def _generating_class(config: Any) -> Any:
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def text_class(config: Any, label: str) -> Any:
    auto_class = _generating_class(config)
    saved_as = (config.architectures or ["a model"])[0]
    own = getattr(transformers, saved_as, None)
    known = type(config) in auto_class._model_mapping or auto_class.__name__ in getattr(config, "auto_map", {})
    if not known or saved_as.endswith("ForMaskedLM") or getattr(own, "main_input_name", "input_ids") != "input_ids":
        raise ArgumentError(
            f"{label} describes {engine.printable(saved_as)}, which does not continue text. Open it in Python, with "
            "headrace.load."
        )
    return auto_class


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _takes(model_class: Any, config: Any) -> bool:
    """A family may have a configuration class of its own, and another family's model classes."""
    mappings = (transformers.MODEL_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    if model_class.config_class is None or isinstance(config, model_class.config_class):
        return True
    relatives = (getattr(mapping.get(type(config), None), "config_class", None) for mapping in mappings)
    return not config.sub_configs and model_class.config_class in relatives


def _generation_config(folder: Path, name: str) -> Any:
    read_json_object(folder / "generation_config.json")
    try:
        return transformers.GenerationConfig.from_pretrained(folder)
    except (TypeError, ValueError) as error:
        raise CheckpointError(
            f"The generation_config.json of {engine.printable(name)} has a value that transformers refuses "
            f"({describe(error)}). Correct it, or remove the file."
        ) from error


def build(folder: Path, config: Any, model_class: Any, dtype: torch.dtype, trust_remote_code: bool, name: str) -> Any:
    model_class = model_class or _model_class(config, trust_remote_code)
    with init_empty_weights():
        if issubclass(model_class, transformers.PreTrainedModel):
            if not _takes(model_class, config):
                config = model_class.config_class.from_pretrained(folder)
            model = model_class._from_config(config, dtype=dtype)
        else:
            model = model_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    model.config.name_or_path = model.name_or_path = name
    if model.can_generate():
        if (folder / "generation_config.json").exists():
            model.generation_config = _generation_config(folder, name)
        else:
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                folder, config_file_name="config.json", _from_model_config=True
            )
    return model


def _matches(patterns: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


class TransformersConventions(Conventions):
    unties_unequal_weights = True
    model: Any

    def extra_files(self) -> tuple[str, ...]:
        return tuple(getattr(type(self.model.config), "extra_files", ()))

    def _routes(self, transforms: list[Any], keys: Iterable[str]) -> Iterator[tuple[str, str, str | None]]:
        """Each stored name, the model's name for it, and the pattern of the converter that takes it, if one does."""
        loading = core_model_loading
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        expected, prefix = self.model.state_dict(keep_vars=True), self.model.base_model_prefix
        for key in sorted(keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, expected)
            yield (key, key, None) if name not in expected and key in expected else (key, name, pattern)

    def names_for(self, stored: Iterable[str]) -> dict[str, str]:
        transforms = conversion_mapping.get_model_conversion_mapping(self.model)
        return {key: name for key, name, _ in self._routes(transforms, stored)}

    def rename(self, stored: dict[str, Origin]) -> dict[str, Origin]:
        model = self.model
        transforms = conversion_mapping.get_model_conversion_mapping(model)
        converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        expected = model.state_dict(keep_vars=True)
        renamed: dict[str, Origin] = {}
        conversions: dict[str, Conversion] = {}
        for key, name, pattern in self._routes(transforms, stored):
            self.new_names[key] = name
            if pattern is None or name not in expected:
                renamed.setdefault(name, stored[key])
            else:
                if name not in conversions:
                    own = expected[name]
                    dtype = self.dtype_of(name, own, own.dtype) if own.is_floating_point() else own.dtype
                    conversions[name] = Conversion(model, by_pattern[pattern], name, dtype)
                conversions[name].add(key, pattern, stored[key])
        for conversion in conversions.values():
            renamed.update(conversion.results())
        # Saving reverses these.
        model._weight_conversions = [each for each in transforms if not hasattr(each, "was_used") or each.was_used()]
        return renamed

    def forget_quantization(self) -> None:
        for module in self.model.modules():
            if isinstance(config := vars(module).get("config"), transformers.PretrainedConfig):
                vars(config).pop("quantization_config", None)

    def finish_loading(self, folder: Path, trust_remote_code: bool) -> None:
        if trust_remote_code:
            finishing.use_custom_generate(self.model, folder)
        finishing.finish_as_its_class_does(self.model, folder)

    def may_be_missing(self, name: str) -> bool:
        return super().may_be_missing(name) or _matches(self.model._keys_to_ignore_on_load_missing, name)

    def may_be_unused(self, name: str) -> bool:
        return _matches(_ONCE_SAVED, name) or _matches(self.model._keys_to_ignore_on_load_unexpected, name)

    def initialiser(self, name: str, is_new: bool) -> Any:
        if is_persistent(self.model, name) and not (is_new or self.may_be_missing(name)):
            return None
        path = name.split(".")
        parents = (self.model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
        return next(p for p in parents if isinstance(p, transformers.PreTrainedModel))._init_weights

    def is_kept_wide(self, name: str) -> bool:
        kept = [*(self.model._keep_in_fp32_modules or ()), *(self.model._keep_in_fp32_modules_strict or ())]
        return _matches([glob.replace("*", ".*") for glob in kept], name)

    def dtype_of(self, name: str, tensor: torch.Tensor, asked: torch.dtype | None) -> torch.dtype:
        dtype = asked or torch.float32
        if _matches([glob.replace("*", ".*") for glob in self.model._get_dtype_plan(dtype)], name):
            return torch.float32
        # The constructor's choice stands where it differs from the model's, and for what it computes.
        own_choice = tensor.dtype != self._built_in or not is_persistent(self.model, name)
        return tensor.dtype if own_choice and tensor.dtype.itemsize >= 4 else dtype

    def for_saving(self, tensors: Tensors, ties: dict[str, str]) -> tuple[Tensors, dict[str, str]]:
        """A tie that the model declares is stored under its source's name. Any other is stored twice."""
        declared = self.model.all_tied_weights_keys
        homes = {name: name for name in tensors} | ties
        left_out = {name for name, source in declared.items() if homes.get(name) == homes.get(source)}
        left_out.update(self.model._keys_to_ignore_on_save or ())
        return reverted(self.model, {name: tensors[home] for name, home in homes.items() if name not in left_out}), {}

    def companions(self, saved_dtype: torch.dtype | None) -> dict[str, str]:
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            if part is not None:
                part.dtype = saved_dtype or self.model.dtype
        files = {"config.json": config.to_json_string()}
        if self.model.can_generate():
            files["generation_config.json"] = own_generation_config(self.model).to_json_string()
        if self.model._auto_class is not None:
            with tempfile.TemporaryDirectory() as folder:
                transformers.dynamic_module_utils.custom_object_save(self.model, folder, config=config)
                files |= {path.name: path.read_text() for path in Path(folder).glob("*.py")}
            files["config.json"] = config.to_json_string()
        return files

    @functools.cached_property
    def _built_in(self) -> torch.dtype:
        floats = [parameter for parameter in self.model.parameters() if parameter.is_floating_point()]
        return max(floats, key=torch.Tensor.numel).dtype if floats else torch.float32
