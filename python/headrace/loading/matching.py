"""Pairs a model's tensors with their values, and reports what does not fit."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.contents import every_tensor, is_persistent, tied_groups
from headrace.checkpoints.quantized import Decoding
from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading.conventions import Conventions
from headrace.origins import Origin
from headrace.streaming.install import Slot, owner_of
from headrace.streaming.views import origin_of


def listed(names: Iterable[str]) -> str:
    return engine.list_names(list(names))


def _split_ties(
    names: list[str], present: list[str], stored: dict[str, Origin], untie: bool
) -> list[tuple[list[str], Origin]]:
    if not untie:
        return [(names, stored[present[-1]])]
    groups = [(list(names), stored[present[0]])]
    for name in present[1:]:
        if not stored[name].equals(groups[0][1]):
            groups[0][0].remove(name)
            groups.append(([name], stored[name]))
    return groups


def _all_groups(model: torch.nn.Module) -> Iterator[tuple[list[str], torch.Tensor, bool]]:
    listings: list[Callable[..., Iterable[tuple[str, torch.Tensor]]]] = [model.named_parameters, model.named_buffers]
    for listing in listings:
        for names, tensor in tied_groups(listing(remove_duplicate=False)):
            yield names, tensor, listing is listings[0]


@dataclasses.dataclass
class Offer:
    """A checkpoint as a model receives it."""

    label: str
    tensors: dict[str, Origin]  # The keys are the model's names.
    objects: dict[str, Any]  # These go to the modules' `set_extra_state`.
    excused: set[str]  # The model's names that a pre-hook lets the checkpoint lack.
    extra: list[str]  # Unused names that `tensors` leaves out.
    raw: Stored | None = None  # The checkpoint as it is stored.
    decoding: Decoding | None = None  # Set if it has quantized weights.
    # The tensors that were left out for their shape: each one's name, its stored shape and the model's.
    mismatched: list[tuple[str, torch.Size, torch.Size]] = dataclasses.field(default_factory=list)


def drop_mismatched(model: torch.nn.Module, offer: Offer) -> None:
    for name, tensor in every_tensor(model).items():
        origin = offer.tensors.get(name)
        if origin is not None and origin.shape != tensor.shape and (origin.shape, tensor.shape) != ((1,), ()):
            offer.mismatched.append((name, offer.tensors.pop(name).shape, tensor.shape))


@dataclasses.dataclass
class Pairing:
    """The slots that have to change, and what does not fit."""

    model: torch.nn.Module
    source: str | None  # None if there is no checkpoint.
    slots: list[Slot] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)
    extra: list[str] = dataclasses.field(default_factory=list)
    valueless: list[str] = dataclasses.field(default_factory=list)
    mismatched: list[str] = dataclasses.field(default_factory=list)
    expected_count: int = 0

    def check(self, allow_missing: bool | None) -> None:
        """`allow_missing` is None where the caller has no such argument, which a message then must not suggest."""
        check = engine.check_any_found if allow_missing else engine.check_complete
        count = 0 if allow_missing is None else self.expected_count
        check(self.missing, self.extra, self.source or "", type(self.model).__name__, count)
        if valueless := [name for name in self.valueless if getattr(*owner_of(self.model, name)).is_meta]:
            raise CheckpointError(
                f"There are no values for {listed(valueless)}: the model has them on the meta device, and "
                + (
                    "no checkpoint was given. Pass one."
                    if self.source is None
                    else f"{self.source} does not hold them."
                )
                + " Build new modules with values. Computed buffers are real under headrace.init_empty_weights()."
            )

    def warn(self) -> None:
        if self.missing:
            message = f"{self.source} lacks {listed(self.missing)}, which have initial values. Train them."
            warnings.warn(message, stacklevel=4)
        if self.mismatched:
            message = f"{self.source} has other shapes for {listed(self.mismatched)}, which have initial values."
            warnings.warn(f"{message} Train them.", stacklevel=4)
        if self.extra:
            message = f"{type(self.model).__name__} does not use these tensors of {self.source}: {listed(self.extra)}."
            warnings.warn(message, stacklevel=4)


def check_has_shapes(model: torch.nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise ArgumentError(f"{listed([name])} has no shape yet. Run the model once before streaming it.")
        if name.encode(errors="replace").decode() != name:
            raise ArgumentError(f"The name {name!r} is not UTF-8, as a weight's must be. Rename its module.")


def match(
    conventions: Conventions,
    offer: Offer | None,
    asked: torch.dtype | None,
    allow_missing: bool = False,
    spare: Mapping[str, Origin] | None = None,
) -> Pairing:
    """With no offer, the model keeps its own values. `spare` values are for tensors that the offer lacks."""
    model, spare = conventions.model, spare or {}
    pairing, found = Pairing(model, offer.label if offer else None), offer.tensors if offer else {}
    own, pairing.mismatched = list(_all_groups(model)), [name for name, *_ in offer.mismatched] if offer else []
    saved = [offer is not None and any(is_persistent(model, name) for name in names) for names, _, _ in own]
    presences, unused = engine.match_tensors(
        [
            engine.ModelTensor(names, tensor.shape, [], is_saved=s)
            for (names, tensor, _), s in zip(own, saved, strict=True)
        ],
        [engine.StoredTensor(name, origin.shape) for name, origin in found.items()],
        pairing.source or "",
    )
    for (names, tensor, is_parameter), expected, present in zip(own, saved, presences, strict=True):
        dtype = conventions.dtype_of(names[0], tensor, asked) if tensor.is_floating_point() else tensor.dtype
        is_excused = all(map(conventions.may_be_missing, names)) or bool(offer and offer.excused.issuperset(names))
        is_lacking = expected and not present and not is_excused
        is_spared = is_lacking and names[0] in spare and spare[names[0]].shape == tensor.shape
        is_mismatched = any(name in pairing.mismatched for name in names)
        if is_lacking and not is_spared and not is_mismatched:
            pairing.missing.append(names[0])
        pairing.expected_count += bool(present) or is_lacking
        if present:
            groups = _split_ties(names, present, found, conventions.unties_unequal_weights)
        elif is_spared:
            groups = [(names, spare[names[0]])]
        elif not tensor.is_meta:
            groups = [(names, origin_of(tensor))] if is_parameter or dtype != tensor.dtype else []
        elif (allow_missing or is_mismatched or not is_lacking) and (
            value := conventions.initial_value(names[0], tensor, is_lacking)
        ) is not None:
            groups = [(names, Origin.of_tensor(value))]
        else:
            pairing.valueless.append(names[0])
            continue
        for group, origin in groups:
            shaped = origin.reshaped(tensor.shape)
            pairing.slots.append(Slot(group, is_parameter, shaped, dtype, conventions.is_kept_wide(group[0])))
    pairing.extra = [name for name in (*unused, *(offer.extra if offer else ())) if not conventions.may_be_unused(name)]
    return pairing
