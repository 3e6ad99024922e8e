"""Reading the training configuration."""

import enum
import json
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from headrace._native import PathLike, Size, engine, path_argument
from headrace.errors import ArgumentError, describe
from headrace.training import process_group

Config = Mapping[str, Any] | PathLike


def find_config(args: Any, *passed: Config | None) -> Config:
    named = (getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config"))
    given = [each for each in (*passed, *named) if each is not None]
    if len(given) != 1:
        raise ArgumentError(
            f"initialize was given {len(given)} configurations. Pass `config` or args.deepspeed_config."
        )
    return given[0]


def _as_json(value: Any) -> Any:
    """Dictionaries also hold paths, dtypes, NumPy's numbers and infinity. What JSON lacks becomes text."""
    if isinstance(value, enum.Enum):
        return _as_json(value.value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    return [_as_json(each) for each in value] if isinstance(value, Sequence) else str(value)


def _from_hjson(text: str) -> Any:
    """DeepSpeed reads its files as Hjson, so they may have trailing commas, # comments and keys without quotes."""
    try:
        import hjson
    except ImportError:
        raise ValueError("it is not valid JSON, and the package hjson, which reads looser files, is missing") from None
    try:
        return hjson.loads(text)
    except (ValueError, IndexError) as error:
        raise ValueError(f"it is not valid JSON or Hjson: {error}") from None


def _text_of(config: Config) -> str:
    try:
        if isinstance(config, Mapping):
            return json.dumps(_as_json(config))
        data = path_argument(config).read_bytes()
        text = data.decode(json.detect_encoding(data))
        # Hjson would read a blank file as an empty configuration, where the engine refuses it.
        return text if engine.is_json_config(text) or not text.strip() else json.dumps(_as_json(_from_hjson(text)))
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"The configuration cannot be read ({describe(error)}). Give a dictionary or a JSON file."
        ) from None


def as_dictionary(config: Config) -> dict[str, Any]:
    """For a configuration that has been read. Hjson also takes the comments that the engine allows in JSON."""
    if isinstance(config, Mapping):
        return dict(config)
    try:
        return dict(json.loads(text := _text_of(config)))
    except ValueError:
        return dict(_as_json(_from_hjson(text)))


def _numbers_in(args: Any) -> dict[str, float]:
    """An attribute of the same name that is no number means something else to this script."""
    found = {}
    for name in engine.auto_argument_names():
        try:
            found[name] = float(getattr(args, name))
        except (AttributeError, TypeError, ValueError):
            continue
    return found


def read_config(
    config: Config,
    budget: Size | None = None,
    offload_dir: PathLike | None = None,
    limits_device: bool = False,
    args: Any = None,
    optimizer: Any = None,
    lr_scheduler: Any = None,
    training_data: Any = None,
) -> engine.ScriptConfig:
    """The last four arguments are those of `initialize`. Warnings are attributed to that function's caller."""
    samples = len(training_data) if isinstance(training_data, Sized) else None
    script = engine.TrainingScript(_numbers_in(args), samples, optimizer is not None, lr_scheduler is not None)
    folder = None if offload_dir is None else path_argument(offload_dir)
    settings = engine.parse_script_config(
        _text_of(config),
        process_group.world_size(),
        "" if budget is None else str(budget),
        folder,
        limits_device,
        script,
    )
    for warning in settings.warnings:
        warnings.warn(warning, stacklevel=3)
    return settings


def read_config_for_building(config: Config) -> engine.ScriptConfig:
    """For `zero.Init`. The optimizer, the scheduler and the warnings are left to `initialize`, which has `args`."""
    script = engine.TrainingScript({}, None, has_optimizer=True, has_scheduler=True)
    return engine.parse_script_config(_text_of(config), process_group.world_size(), "", None, False, script)
