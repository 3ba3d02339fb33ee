"""The proxy's listening socket, its HTTP client, and its shutdown."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable

import aiohttp
from aiohttp import web

from explorer.errors import UserError
from explorer.recording.proxy import Proxy
from explorer.recording.recorder import Recorder
from explorer.recording.upstream import Upstream

LISTEN_HOST = "127.0.0.1"

_MAX_HEADER_BYTES = 2**16
_KEEPALIVE_SECONDS = 4  # under the 5 s after which uvicorn and llama-server close an idle connection
_SHUTDOWN_TIMEOUT_SECONDS = 0.5
# By default the writer thread could hold the GIL for 5 ms while a chunk waits.
_SWITCH_INTERVAL_SECONDS = 0.0005


def bind_socket(port: int) -> socket.socket:
    try:
        return socket.create_server((LISTEN_HOST, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen on {LISTEN_HOST}:{port}: {reason}. Choose another --port.") from error


async def serve_until_signal(
    listener: socket.socket, upstream: Upstream, recorder: Recorder, on_ready: Callable[[], None]
) -> int:
    """Serve until SIGINT, SIGTERM or SIGHUP, and return that signal's number."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    logging.getLogger("aiohttp.server").addFilter(_omit_parser_errors)
    async with _create_session() as session:
        proxy = Proxy(upstream, session, recorder)
        application = web.Application()
        application.router.add_route("*", "/{path:(?s:.*)}", proxy.handle_request)
        runner = web.AppRunner(
            application,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,  # a client that disconnects also stops the upstream's generation
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
            on_ready()
            return await signals.get()
        finally:
            proxy.is_stopping = True
            await runner.cleanup()


def _omit_parser_errors(record: logging.LogRecord) -> bool:
    """Filter out malformed requests, whose messages quote headers. The client gets status 400."""
    return not (record.exc_info and isinstance(record.exc_info[1], aiohttp.http.HttpProcessingError))


def _create_session() -> aiohttp.ClientSession:
    """Return a client that adds nothing to a request: no header, cookie, proxy, timeout or queueing."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        trust_env=False,
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
    )
