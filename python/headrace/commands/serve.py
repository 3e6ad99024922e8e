"""`headrace serve`."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from typing import TextIO

from headrace.commands.entry import Arguments, main, say
from headrace.commands.terminal import shown
from headrace.errors import ArgumentError, HeadraceError

# For a model whose configuration sets no limit.
_USUAL_CONTEXT_TOKENS = 32768
# How long clients get to take the last bytes of their replies.
_CLOSING_SECONDS = 2


def _key() -> str:
    key = os.environ.pop("HEADRACE_API_KEY", None)
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise ArgumentError("The API key is empty, or has spaces or other than ASCII. Use letters and digits.")
    return key or ""


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so clients are refused until the model is ready."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        # Until it listens, the option would let a second server take the same port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise HeadraceError(
            f"Cannot listen on '{host}', port {port}: {cause}. Choose another --host or --port."
        ) from None
    return listener


def _stop(*_: object) -> None:
    """A second signal ends the process at once."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


def serve(arguments: Arguments, output: TextIO) -> int:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise HeadraceError("The server needs FastAPI and uvicorn. Run 'pip install fastapi uvicorn'.")
    key, host = _key(), arguments.get("host", "127.0.0.1")
    listener = _bound(host, int(arguments.get("port", 8000)))
    address, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(address).is_loopback
    if not (is_loopback or key):
        say(f"warning: Anyone who can reach {address} may use this model. Give --api-key, or leave --host out.")

    import uvicorn

    from headrace._native import engine
    from headrace.commands.models import Chosen
    from headrace.commands.serving.app import Limits, Service, make_app
    from headrace.commands.serving.preparing import Preparer
    from headrace.commands.serving.worker import Worker
    from headrace.generating.runner import context_of

    chosen = Chosen(arguments)
    own = context_of(chosen.model)
    context = arguments.integer("context") or own or _USUAL_CONTEXT_TOKENS
    if own is not None and context > own:
        raise ArgumentError(f"--context is {context}, and this model's limit is {own} tokens. Ask for fewer.")
    limits = Limits(engine.parse_size(arguments.get("max-body-size", "4MB")), int(arguments.get("max-queue", 128)))
    name, worker = shown(arguments["MODEL"].rstrip("/")), Worker(chosen.model, chosen.options)
    service = Service(name, Preparer(chosen, context, "max-new-tokens" in arguments), worker, limits)
    app = make_app(service, engine.Access(key, host, is_loopback))
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=_CLOSING_SECONDS)
    )
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # It would report each client that leaves.
    worker.warm_up()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.listen(2048)
    # The model keeps the main thread, where a signal can stop a pass.
    thread = threading.Thread(target=server.run, args=([listener],), name="headrace-http", daemon=True)
    thread.start()
    with contextlib.suppress(KeyboardInterrupt):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop)
        place = f"[{address}]" if ":" in address else address
        print(f"Serving {name} at http://{place}:{port}/v1", file=output, flush=True)
        worker.run()
    worker.close()
    server.should_exit = True
    thread.join()
    return 0


if __name__ == "__main__":
    sys.exit(main(serve))
