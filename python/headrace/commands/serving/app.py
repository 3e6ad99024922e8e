"""The HTTP side: routes, limits, and carrying the engine's replies to clients for as long as they stay."""

import asyncio
import contextlib
import dataclasses
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace._native import engine
from headrace.commands.serving.preparing import Preparer, RefusedError, refuse_if
from headrace.commands.serving.worker import ClosedError, Ticket, Worker
from headrace.errors import ArgumentError, BudgetError
from headrace.generating.requests import Result

_JSON = "application/json"
_BODY_SECONDS = 60
_STATUSES = {ArgumentError: 400, BudgetError: 503, ClosedError: 503}


@dataclasses.dataclass
class Limits:
    body_bytes: int
    answers: int  # Those that are running or waiting.


def _refusing(refusal: engine.Refusal) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return Response(refusal.body(), refusal.status, headers, _JSON)


class Service:
    """All its methods run on the server's event loop."""

    def __init__(self, name: str, preparer: Preparer, worker: Worker, limits: Limits) -> None:
        self.name, self.started = name, int(time.time())
        self._preparer, self._worker, self._limits = preparer, worker, limits
        self.answers = 0

    def _check_room(self, count: int) -> None:
        most = self._limits.answers
        if count > most:
            raise RefusedError(
                engine.Refusal(400, f"That is {count} answers, and the limit is {most}. Ask for fewer.", "n")
            )
        if self.answers + count > most:
            message = f"The server has its limit of {most} answers running or waiting. Try again soon."
            raise RefusedError(engine.Refusal(429, message, code="rate_limit_exceeded"))

    async def read(self, request: Request, endpoint: engine.Endpoint) -> engine.ApiRequest:
        most = self._limits.body_bytes
        too_large = engine.Refusal(
            413, f"The body exceeds the limit of {most} bytes. Send less.", code="request_too_large"
        )
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
            raise RefusedError(engine.Refusal(415, f"The body must be JSON. Send the header 'Content-Type: {_JSON}'."))
        refuse_if(too_large if int(request.headers.get("content-length", 0)) > most else None)
        self._check_room(1)
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    refuse_if(too_large if len(body) > most else None)
        except (TimeoutError, ClientDisconnect):
            raise RefusedError(
                engine.Refusal(408, f"The body did not arrive in {_BODY_SECONDS} seconds. Send it again.")
            ) from None
        parsed = await asyncio.to_thread(engine.parse_api_request, bytes(body), endpoint, self.name)
        if isinstance(parsed, engine.Refusal):
            raise RefusedError(parsed)
        return parsed

    async def answer(self, request: engine.ApiRequest, send: Send) -> None:
        """The status waits for the first text, so that a failure before that still gets its own."""
        count, tickets, has_begun = len(request.prompts) * request.choices_per_prompt, list[Ticket](), False
        self._check_room(count)
        self.answers += count
        kind = b"text/event-stream; charset=utf-8" if request.streams else _JSON.encode()
        headers = [(b"content-type", kind), (b"cache-control", b"no-cache")]
        try:
            tickets = await asyncio.to_thread(self._preparer.tickets, request)
            async for part in self._parts(request, tickets):
                if part and not has_begun:
                    has_begun = True
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                if part:
                    await send({"type": "http.response.body", "body": part.encode(), "more_body": True})
            last = ""
        except RefusedError as error:
            if not has_begun:
                raise
            last = f"data: {error.refusal.body()}\n\n"
        finally:
            self.answers -= count
            self._worker.cancel(tickets)
        await send({"type": "http.response.body", "body": last.encode()})

    async def _parts(self, request: engine.ApiRequest, tickets: list[Ticket]) -> AsyncIterator[str]:
        reply = engine.ApiReply(request, self.name, uuid.uuid4().hex, int(time.time()), self._preparer.syntax)
        events: asyncio.Queue[tuple[Ticket, str | Result]] = asyncio.Queue()
        loop, left = asyncio.get_running_loop(), {ticket: choice for choice, ticket in enumerate(tickets)}
        is_parsed_whole = self._preparer.is_parsed_by_tokenizer(request)
        for ticket in tickets:
            ticket.deliver = lambda *event: loop.call_soon_threadsafe(events.put_nowait, event)
        self._worker.submit(tickets)
        while left:
            ticket, event = await events.get()
            if isinstance(event, str):
                yield "" if is_parsed_whole else reply.add_text(left[ticket], event)
                continue
            if event.error:
                raise RefusedError(engine.Refusal(_STATUSES.get(type(event.error), 500), str(event.error)))
            choice = left.pop(ticket)
            if is_parsed_whole:
                text, calls = self._preparer.parse(request, ticket, event.token_ids) or (event.text, [])
                yield reply.add_text(choice, text) + "".join(reply.add_call(choice, call) for call in calls)
            assert ticket.request is not None
            counts = engine.TokenCounts(len(ticket.prompt.ids), ticket.request.cached_tokens, len(event.token_ids))
            yield reply.finish(choice, event.finish_reason == "length", counts)


class _Answer(Response):
    """Its work is cancelled as soon as the client has gone, whether or not it streams."""

    def __init__(self, service: Service, request: engine.ApiRequest) -> None:
        super().__init__()
        self._service, self._request = service, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._service.answer(self._request, send))
        leaving = asyncio.ensure_future(receive())  # The body has been read, so nothing else can come.
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            leaving.cancel()


class _Gate:
    """It stands before the routes, so that a caller who may not use them learns nothing of them."""

    def __init__(self, app: ASGIApp, access: engine.Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        get = Headers(scope=scope).get
        caller = engine.Caller(get("host", ""), get("origin"), get("sec-fetch-site", ""), get("authorization", ""))
        refusal = self._access.check(caller, needs_key=scope["path"] != "/health")
        # When the server ends, it cancels the requests of clients that have stalled.
        with contextlib.suppress(asyncio.CancelledError):
            await (self._app if refusal is None else _refusing(refusal))(scope, receive, send)


def make_app(service: Service, access: engine.Access) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(_Gate, access=access)

    @app.exception_handler(RefusedError)
    async def refused(_: Request, error: RefusedError) -> Response:
        return _refusing(error.refusal)

    @app.exception_handler(HTTPException)
    async def unknown(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. GET /health or /v1/models, or POST to /v1/chat/completions or /v1/completions."
        return _refusing(engine.Refusal(error.status_code, message, code="unknown_url"))

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        return _refusing(engine.Refusal(500, f"The server failed: {type(error).__name__}. Its log has the details."))

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "answers": service.answers}

    @app.get("/v1/models")
    async def models() -> Response:
        return Response(engine.model_list_reply(service.name, service.started), media_type=_JSON)

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        refuse_if(engine.check_model_name(name, service.name))
        return Response(engine.model_reply(service.name, service.started), media_type=_JSON)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return _Answer(service, await service.read(request, engine.Endpoint.chat))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return _Answer(service, await service.read(request, engine.Endpoint.completions))

    return app
