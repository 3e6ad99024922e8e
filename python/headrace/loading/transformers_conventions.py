"""How transformers' models relate to their checkpoints."""

import copy
import functools
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading

from headrace.checkpoints.contents import every_tensor, is_persistent, tied_groups
from headrace.loading import finishing
from headrace.loading.conventions import Conventions, Tensors
from headrace.loading.converters import Conversion, reverted
from headrace.loading.generating import own_generation_config
from headrace.origins import Origin
from headrace.streaming.install import owner_of, put

# Buffers that older releases saved, and that models now compute.
_ONCE_SAVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


def _matches(patterns: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


class TransformersConventions(Conventions):
    unties_unequal_weights = True
    report_type = set
    model: Any

    def extra_files(self) -> tuple[str, ...]:
        return tuple(getattr(type(self.model.config), "extra_files", ()))

    def _transforms(self) -> list[Any]:
        return conversion_mapping.get_model_conversion_mapping(self.model, self.key_mapping)  # type: ignore[no-any-return]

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
        return {key: name for key, name, _ in self._routes(self._transforms(), stored)}

    def rename(self, stored: dict[str, Origin]) -> dict[str, Origin]:
        model, transforms = self.model, self._transforms()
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

    def initialise_all_but(self, stored: Collection[str]) -> None:
        """It draws the same random numbers. A parameter that no initialiser reaches stays without values."""
        model, own = self.model, every_tensor(self.model)
        blanks = []
        for names, tensor in tied_groups(own.items()):
            is_stored = any(name in stored for name in names)
            if tensor.is_meta and tensor.is_floating_point() and not is_stored:
                values = torch.full_like(tensor, torch.nan, device="cpu")
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                put(model, names, torch.nn.Parameter(values, tensor.requires_grad) if is_parameter else values)
                blanks.append((names, tensor))
            else:
                vars(tensor)["_is_hf_initialized"] = is_stored
        if not blanks:
            return
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        model.initialize_weights()
        for names, blank in blanks:
            if getattr(*owner_of(model, names[0])).isnan().any():
                put(model, names, blank)

    def finish_loading(self, folder: Path, trust_remote_code: bool, runs_override: bool) -> None:
        if trust_remote_code:
            finishing.use_custom_generate(self.model, folder)
        if runs_override:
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
