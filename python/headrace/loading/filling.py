"""The steps between an open checkpoint and a model's tensors, which every way of loading a model shares."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping

import torch

from headrace._native import engine
from headrace.checkpoints.contents import every_tensor, is_persistent, tied_groups, with_extra_state
from headrace.checkpoints.quantized import quantization_of
from headrace.checkpoints.stored import Stored
from headrace.errors import CheckpointError
from headrace.loading import hooks
from headrace.loading.conventions import Conventions
from headrace.loading.decoding import decode_for
from headrace.loading.generating import disable_automatic_compilation
from headrace.loading.matching import Offer, Pairing, match
from headrace.loading.originals import remember_original
from headrace.origins import Origin
from headrace.streaming.derived import watch_new_layers
from headrace.streaming.install import Settings, install
from headrace.training.own_optimizers import watch_optimizers


def _destination(tensor: torch.Tensor | None, is_used_by_hook: bool) -> engine.Destination:
    if tensor is None:
        return engine.Destination.other if is_used_by_hook else engine.Destination.unused
    is_wide = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and tensor.dtype.itemsize > 1
    return engine.Destination.wide_parameter if is_wide else engine.Destination.other


def _check_not_quantized(
    conventions: Conventions, stored: Stored, label: str, targets: dict[str, str], used: Collection[Origin]
) -> None:
    """`targets` gives the model's name for each stored one, and `used` the stored tensors that hooks took."""
    model, own, filled = conventions.model, every_tensor(conventions.model), set(targets.values())
    lacks_values = any(
        filled.isdisjoint(names) and is_persistent(model, names[0]) and not conventions.may_be_missing(names[0])
        for names, _ in tied_groups(own.items())
    )
    offered = [
        engine.OfferedTensor(
            engine.printable(name), origin.format, origin.shape, _destination(own.get(targets[name]), origin in used)
        )
        for name, origin in stored.tensors.items()
    ]
    engine.refuse_quantization(engine.find_quantization(offered, stored.declared, lacks_values), label)


def _unwrapped(model: torch.nn.Module, stored: Stored, is_hooked: bool) -> Stored:
    # Pre-hooks expect the names that the model's state_dict hooks give.
    own = list(model.state_dict(keep_vars=True)) if is_hooked else [*every_tensor(model), *with_extra_state(model)]
    new = engine.unwrap_names([*stored.tensors, *stored.objects], own)
    tensors = {new.get(name, name): origin for name, origin in stored.tensors.items()}
    objects = {new.get(name, name): value for name, value in stored.objects.items()}
    versions = stored.versions
    if new and versions is not None:
        paths = engine.unwrap_names(
            [f"{path}." for path in versions], [f"{path}." for path, _ in model.named_modules()]
        )
        versions = {paths.get(f"{path}.", f"{path}.")[:-1]: value for path, value in versions.items()}
    return dataclasses.replace(stored, tensors=tensors, objects=objects, versions=versions)


def _offer_as_it_is(conventions: Conventions, stored: Stored, label: str, is_hooked: bool, used: set[Origin]) -> Offer:
    """Adds the tensors that hooks read to `used`, even if it then fails."""
    model = conventions.model
    offer = Offer(engine.printable(label), {}, dict(stored.objects), set(), [])
    places: dict[Origin, str] = {}
    try:
        offer.tensors = dict(conventions.rename(stored.tensors))
        if is_hooked:
            renamed = dataclasses.replace(stored, tensors=offer.tensors)
            outcome = hooks.run_pre_hooks(model, renamed, offer.label, not conventions.unties_unequal_weights)
            own = every_tensor(model)
            offer.tensors, offer.objects = outcome.tensors, {}
            used |= outcome.used
            offer.extra = [name for name in outcome.extra if name not in own]
            offer.excused = set() if outcome.missing is None else own.keys() - set(outcome.missing)
            places = dict.fromkeys(used, "") | {origin: name for name, origin in offer.tensors.items()}
    finally:
        # Codes also explain an error above better than it does itself.
        targets = {
            name: places.get(each, conventions.new_names.get(name, name)) for name, each in stored.tensors.items()
        }
        _check_not_quantized(conventions, stored, offer.label, targets, used)
    owners = with_extra_state(model)
    offer.objects |= {name: offer.tensors.pop(name).read() for name in owners if name in offer.tensors}
    offer.extra += [name for name in offer.objects if name not in owners]
    return offer


def offer_to(conventions: Conventions, stored: Stored, label: str, runs_hooks: bool, unwraps: bool = True) -> Offer:
    """Decodes quantized weights, gives them the model's names, runs its pre-hooks, and refuses codes that are left.

    With `runs_hooks`, use it inside `hooks.restored_after_an_error`.
    """
    model = conventions.model
    is_hooked = runs_hooks and hooks.has_pre_hooks(model)

    def unwrapped(each: Stored) -> Stored:
        return _unwrapped(model, each, is_hooked) if unwraps else each

    raw, used = unwrapped(stored), set[Origin]()
    if quantization_of(stored) is None:
        return dataclasses.replace(_offer_as_it_is(conventions, raw, label, is_hooked, used), raw=stored)
    if is_hooked:
        # Only running the hooks tells whether they apply the scales themselves.
        with contextlib.suppress(CheckpointError), hooks.restored_after_an_error(model):
            return dataclasses.replace(_offer_as_it_is(conventions, raw, label, is_hooked, used), raw=stored)
    decoding = decode_for(conventions, stored, raw, label, used)
    offer = _offer_as_it_is(conventions, unwrapped(decoding.stored), label, is_hooked, set())
    return dataclasses.replace(offer, raw=stored, decoding=decoding if decoding.weights else None)


def set_extra_state(model: torch.nn.Module, offer: Offer) -> None:
    for name, module in with_extra_state(model).items():
        if name in offer.objects:
            module.set_extra_state(offer.objects[name])


def fill(
    conventions: Conventions,
    offer: Offer | None,
    settings: Settings,
    runs_hooks: bool,
    spare: Mapping[str, Origin] | None = None,
) -> Pairing:
    """Streams the offered values, or with no offer the model's own."""
    model = conventions.model
    pairing = match(conventions, offer, settings.dtype, settings.allow_missing, spare)
    # A post-hook may excuse or supply what is missing, so the verdict has to wait for it.
    has_post_hooks = offer is not None and runs_hooks and hooks.has_post_hooks(model)
    if not has_post_hooks:
        pairing.check(settings.allow_missing)
    install(model, pairing.slots, settings)
    watch_new_layers()
    watch_optimizers()
    if offer is not None:
        set_extra_state(model, offer)
    remember_original(model, offer, pairing.slots, not (pairing.missing or pairing.mismatched), settings.storage_dtype)
    if has_post_hooks:
        hooks.run_post_hooks(model, pairing.missing, pairing.extra)
        pairing.check(settings.allow_missing)
    if settings.device.type != "cpu":
        disable_automatic_compilation(model)
    pairing.warn()
    return pairing
