import dataclasses
from collections import OrderedDict
from typing import Any

from torch.utils import _pytree


class BaseOutput(OrderedDict[str, Any]):
    """The base of dataclasses that also read as a dictionary and as a tuple, both without the fields that are None."""

    def __init_subclass__(cls) -> None:
        _pytree.register_pytree_node(
            cls,
            lambda output: (list(output.values()), list(output)),
            lambda values, keys: cls(**dict(zip(keys, values, strict=True))),
            serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
            flatten_with_keys_fn=lambda output: ([(_pytree.MappingKey(k), v) for k, v in output.items()], list(output)),
        )

    def _field_values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        values = self._field_values()
        if not values:
            raise ValueError(f"{type(self).__name__} has no fields. Declare at least one.")
        first, *others = values.values()
        given_a_dictionary = isinstance(first, dict) and all(value is None for value in others)
        self_items = first if given_a_dictionary else {key: value for key, value in values.items() if value is not None}
        for key, value in self_items.items():
            self[key] = value

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        super().__setattr__(key, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not None and name in self:
            super().__setitem__(name, value)
        super().__setattr__(name, value)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError(f"Entries cannot be added to or removed from a {type(self).__name__}. Copy it with dict().")

    __delitem__ = pop = setdefault = update = _refuse

    def __reduce__(self) -> Any:
        return type(self), tuple(self._field_values().values()), None, None, iter(self.items())

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())
