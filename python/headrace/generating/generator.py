"""What stays with a model from one call of `generate` to the next: its caches, its draft, and what drafts have cost."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from headrace._native import engine
from headrace.errors import ArgumentError
from headrace.generating import drafts
from headrace.generating.caches import ModelCaches
from headrace.generating.drafting import Drafter
from headrace.generating.job import Job, Listener
from headrace.generating.requests import Request
from headrace.generating.runner import UnsupportedModelError
from headrace.streaming.loans import lenders_in
from headrace.streaming.views import CellView

_generators: weakref.WeakKeyDictionary[Any, "Generator"] = weakref.WeakKeyDictionary()
# A forked child must neither use nor destroy a generator that its parent's threads were in the middle of.
_abandoned: list["Generator"] = []


def _forget_in_child() -> None:
    _abandoned.extend(each for each in _generators.values() if each.user is not None)
    _generators.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def store_of(model: Any) -> engine.WeightStore | None:
    own = (each._cell.store for each in model.parameters() if isinstance(each, CellView))
    return next(own, None) or next(filter(None, (lender._store() for lender, _ in lenders_in(model))), None)


def switch_of_rotations(model: Any) -> int | None:
    """LongRoPE rotates all of a pass's tokens in another way as soon as one of them lies beyond this position."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == "longrope"]
    return min((each["original_max_position_embeddings"] for each in kinds), default=None)


class Generator:
    """It must not keep its model alive."""

    def __init__(self, own_store: engine.WeightStore | None) -> None:
        self.own_store = own_store
        self.store = own_store or engine.WeightStore(engine.Budget.by_default())
        self.user: int | None = None
        self._lock = threading.Lock()
        kv = self._kv = engine.KvStore(self.store)
        self._caches, self._draft_caches = ModelCaches(self.store, kv, 0), ModelCaches(self.store, kv, 1)
        self._scheduler = engine.Scheduler()
        self._draft_name: str | None = None
        self._draft: Any = None

    @staticmethod
    @contextlib.contextmanager
    def of(model: Any) -> Iterator["Generator"]:
        """Threads that use the same model take turns."""
        store = store_of(model)
        if model in _generators and _generators[model].own_store is not store:
            del _generators[model]
        generator = _generators.get(model) or _generators.setdefault(model, Generator(store))
        if generator.user == threading.get_ident():
            raise ArgumentError("generate was called from its own callback. Call it after the first call has returned.")
        with generator._lock:
            try:
                generator.user = threading.get_ident()
                yield generator
            finally:
                generator.user = None

    def expect_follow_ups(self) -> None:
        """Many conversations take turns, so each one's cache is worth keeping on the disk."""
        self._kv.expect_follow_ups()

    def get_ready(self, model: Any, draft: Any, tokenizer: Any) -> Any:
        """Returns the draft model that the argument stands for, if any."""
        if self._caches.check(model) and self._draft_name == "self":
            self._draft = self._draft_name = None
        name = drafts.name_of(draft)
        if draft is None or name == "lookup":
            return None
        if name not in (None, "auto", self._draft_name):
            load = None if name == "self" else drafts.find_draft(draft, model, self.store)
            # The old one goes first, since the two may not fit together.
            self._draft = self._draft_name = None
            made = load() if load else drafts.make_own_draft(model, self.store)
            if load:
                drafts.check_vocabulary(made, model, tokenizer)
                made = made if drafts.can_draft(made, model) else None
            self._draft, self._draft_name = made, None if made is None else name
        elif name is None:
            drafts.check_vocabulary(draft, model, tokenizer)
            if not drafts.can_draft(draft, model):
                return None
        chosen = draft if name is None else self._draft
        if chosen is not None and self._draft_caches.check(chosen):
            self._scheduler.forget_draft_model()
        return chosen

    def run(self, model: Any, draft: Any, looks_up: bool, requests: list[Request], listener: Listener) -> None:
        switch = switch_of_rotations(model)

        def is_usual(request: Request) -> bool:
            """Any other runs alone, on the model's own cache."""
            return not request.inputs and not (switch and len(request.ids) + request.most_new_tokens > switch)

        usual, others = [x for x in requests if is_usual(x)], [x for x in requests if not is_usual(x)]
        # Later requests must not keep those others waiting.
        more = functools.partial(listener.more, is_usual) if listener.more and not others else None
        try:
            self._job(model, draft, looks_up, listener).run(usual, more)
        except UnsupportedModelError:
            self._caches.refuse_paging()
            self._job(model, draft, looks_up, listener).run(usual, more)
        if others:
            self._job(model, None, False, listener, is_plain=True).run(others)

    def _job(self, model: Any, draft: Any, looks_up: bool, listener: Listener, is_plain: bool = False) -> Job:
        runner, drafter, draft_store = self._caches.runner(model, is_plain=is_plain), None, None
        if draft is not None:
            shares_cache = runner.is_paged and draft is self._draft and self._draft_name == "self"
            drafter = Drafter(draft, self._caches if shares_cache else self._draft_caches, shares_cache)
            draft_store = store_of(draft)
        self._scheduler.clear()
        self._scheduler.use_drafts(looks_up, draft is not None)
        return Job(runner, drafter, self._scheduler, self.store, draft_store, listener)
