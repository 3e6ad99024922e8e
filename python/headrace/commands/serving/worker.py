"""The one thread that runs the model. Requests join its passes, and leave them, while it does."""

import collections
import dataclasses
import os
import threading
import traceback
from collections.abc import Callable, Collection
from typing import Any

from headrace.commands.entry import explain, say
from headrace.errors import HeadraceError
from headrace.generating.entry import Intake, Options
from headrace.generating.generator import Generator
from headrace.generating.job import Listener
from headrace.generating.requests import Encoded, Request, Result

_SECONDS_BETWEEN_SIGNALS = 0.2


class ClosedError(HeadraceError):
    """The server is ending."""


@dataclasses.dataclass(eq=False)
class Ticket:
    """One answer that a client waits for."""

    prompt: Encoded
    options: Options
    shown_tokens: Collection[int]  # Special tokens that its text should have.
    # It is called on the worker's thread with each piece of text, and last with the result.
    deliver: Callable[["Ticket", str | Result], object] = lambda *_: None
    request: Request | None = None
    is_cancelled: bool = False


class Worker:
    """Any thread may call `submit` and `cancel`."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._intake = model, Intake(model, options, needs_tokenizer=True)
        self._changed = threading.Condition()
        self._waiting: collections.deque[Ticket] = collections.deque()
        self._begun: dict[int, Ticket] = {}  # By the index of its request.
        self._count, self._is_closed = 0, False

    def warm_up(self) -> None:
        """Loads the draft and makes a pass, so that what is wrong with either shows before any client comes."""
        results: dict[int, Result] = {}
        with Generator.of(self._intake.model) as generator:
            generator.expect_follow_ups()
        intake = Intake(self._model, dataclasses.replace(self._intake.options, max_new_tokens=1))
        intake.run([intake.request(0, [0])], Listener(results.__setitem__))
        if error := results[0].error:
            raise error

    def submit(self, tickets: list[Ticket]) -> None:
        with self._changed:
            self._waiting += tickets
            self._changed.notify()
            if self._is_closed:
                self.close()

    def cancel(self, tickets: list[Ticket]) -> None:
        """Those that have ended are left alone."""
        with self._changed:
            for ticket in tickets:
                ticket.is_cancelled = True
                if ticket.request:
                    ticket.request.is_cancelled = True
            self._waiting = collections.deque(each for each in self._waiting if not each.is_cancelled)

    def run(self) -> None:
        """It ends only by a signal's exception."""
        listener = Listener(self._finish, lambda index, text: self._deliver(self._begun[index], text), more=self._take)
        while True:
            with self._changed:
                # A signal that another thread takes does not end a wait, and its handler runs only on this one.
                if not self._changed.wait_for(lambda: self._waiting, _SECONDS_BETWEEN_SIGNALS):
                    continue
            try:
                self._intake.run(self._take(lambda _: True), listener)
            except Exception as error:  # The pass is lost, but later requests may be served.
                self._report(error)
                self._fail(list(self._begun.values()), HeadraceError(f"The model failed: {type(error).__name__}."))
                self._begun.clear()

    def close(self) -> None:
        """Call it once `run` has ended. Every request, then or later, gets an error."""
        with self._changed:
            self._is_closed = True
            self._fail([*self._begun.values(), *self._waiting], ClosedError("The server is ending. Try again later."))
            self._begun.clear()
            self._waiting.clear()

    def _take(self, suits: Callable[[Request], bool]) -> list[Request]:
        """The requests that wait, in order, up to the first that cannot join."""
        taken = []
        while ticket := self._first_waiting():
            try:
                request = ticket.request or self._request_for(ticket)
            except Exception as error:
                self._fail([ticket], error if isinstance(error, HeadraceError) else HeadraceError(explain(error)))
                self.cancel([ticket])
                continue
            with self._changed:
                ticket.request = request
                if ticket.is_cancelled:
                    continue
                if not suits(request):
                    break
                self._begun[request.index] = ticket
                self._waiting.popleft()
            taken.append(request)
        return taken

    def _first_waiting(self) -> Ticket | None:
        with self._changed:
            return self._waiting[0] if self._waiting else None

    def _request_for(self, ticket: Ticket) -> Request:
        self._count += 1
        return Intake(self._model, ticket.options).request(self._count, ticket.prompt, ticket.shown_tokens)

    def _finish(self, index: int, result: Result) -> None:
        if result.error:
            self._report(result.error)
        self._deliver(self._begun[index], result)
        del self._begun[index]

    @staticmethod
    def _deliver(ticket: Ticket, event: str | Result) -> None:
        if not ticket.is_cancelled:
            ticket.deliver(ticket, event)

    def _fail(self, tickets: list[Ticket], error: HeadraceError) -> None:
        for ticket in tickets:
            self._deliver(ticket, Result("", [], "error", error))

    @staticmethod
    def _report(error: Exception) -> None:
        say("".join(traceback.format_exception(error)) if os.environ.get("HEADRACE_TRACEBACK") else explain(error))
