"""Forwarding of one request and its response, with a copy of each chunk to the call's capture."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from explorer.recording.bodies import filter_accept_encoding
from explorer.recording.capture import CallCapture
from explorer.recording.recorder import Recorder
from explorer.recording.redaction import list_secrets
from explorer.recording.streams import create_assembler
from explorer.recording.upstream import Upstream, is_local_host

_HOP_BY_HOP_HEADERS = {
    *("connection", "expect", "host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("proxy-authenticate", "proxy-authorization", "proxy-connection"),
}
_UPSTREAM_ERRORS = (aiohttp.ClientError, HttpProcessingError, TimeoutError)
_CLIENT_CLOSED_STATUS = 499  # nginx's convention


class Proxy:
    def __init__(self, upstream: Upstream, session: aiohttp.ClientSession, recorder: Recorder) -> None:
        self.upstream, self.session, self.recorder = upstream, session, recorder
        self.is_stopping = False

    async def handle_request(self, request: web.Request) -> web.StreamResponse:
        if not is_local_host(request.headers.get("Host", "")):
            return _build_error_response(403, "The Host header is not local. Connect to 127.0.0.1 or localhost.")
        return await _Exchange(self, request).forward_call()


class _Exchange:
    def __init__(self, proxy: Proxy, request: web.Request) -> None:
        self._proxy, self._request = proxy, request
        self._read_lock = asyncio.Lock()
        self._capture: CallCapture | None = None  # None if the call is not to be recorded, or already is
        if request.method == "POST" and (assembler := create_assembler(request.path)):
            secrets = list_secrets([*request.headers.items(), *request.query.items()])
            self._capture = CallCapture(assembler, request.headers.get("Content-Encoding", ""), secrets)

    async def forward_call(self) -> web.StreamResponse:
        try:
            try:
                upstream_response = await self._send_request()
            except _UPSTREAM_ERRORS as error:
                message = f"No response from the upstream: {_describe_error(error)}."
                await self._record_call(message, default_status=502)
                return _build_error_response(502, message)
            async with upstream_response:
                return await self._relay_response(upstream_response)
        except (asyncio.CancelledError, ConnectionError) as error:
            cause = "The recorder was stopped" if self._proxy.is_stopping else "The client disconnected"
            await self._record_call(f"{cause} before the response ended.", is_connected=False)
            raise asyncio.CancelledError from error  # aiohttp logs any other exception

    async def _send_request(self) -> aiohttp.ClientResponse:
        request = self._request
        headers = [
            (name, filter_accept_encoding(value) if self._capture and name.lower() == "accept-encoding" else value)
            for name, value in _list_end_to_end_headers(request.headers)
        ]
        # A body that has already arrived is sent in one packet with the headers.
        body = (await self._read_request_chunk() or None) if request.content.is_eof() else self._iter_request_chunks()
        return await self._proxy.session.request(
            request.method,
            self._proxy.upstream.build_url(request.rel_url),
            headers=headers,
            data=body,
            allow_redirects=False,
        )

    async def _read_request_chunk(self) -> bytes:
        async with self._read_lock:
            chunk = await self._request.content.readany()
            if self._capture:
                self._capture.add_request_chunk(chunk)
            return chunk

    async def _iter_request_chunks(self) -> AsyncIterator[bytes]:
        while chunk := await self._read_request_chunk():
            yield chunk

    async def _relay_response(self, source: aiohttp.ClientResponse) -> web.StreamResponse:
        """Forward `source`. The call is recorded before the client receives the bytes that end it."""
        headers = list(_list_end_to_end_headers(source.headers))
        response = web.StreamResponse(status=source.status, reason=source.reason, headers=headers)
        if self._capture:
            self._capture.add_response_headers(source.status, source.headers)
        if source.content.at_eof():
            await self._record_call()
        await response.prepare(self._request)
        while not source.content.at_eof():
            chunk, interruption = await _read_response_chunk(source.content)
            if self._capture:
                self._capture.add_response_chunk(chunk)
                if interruption or source.content.at_eof() or self._capture.has_stream_ended:
                    await self._record_call(interruption)
            if chunk:
                await response.write(chunk)
            if interruption:
                if transport := self._request.transport:
                    transport.close()  # with no last chunk, so that the client sees the same truncation
                return response
        await self._record_call()
        return response

    async def _record_call(
        self, interruption: str = "", default_status: int = _CLIENT_CLOSED_STATUS, is_connected: bool = True
    ) -> None:
        if self._capture is None:
            return
        with suppress(HttpProcessingError, web.RequestPayloadError):
            while is_connected and await self._read_request_chunk():  # the upstream may not have read it all
                pass
        capture, self._capture = self._capture, None
        capture.status = capture.status or default_status
        await self._proxy.recorder.record_call(capture, interruption)


async def _read_response_chunk(content: aiohttp.StreamReader) -> tuple[bytes, str]:
    """Return the next bytes, and the reason if the connection broke after them."""
    try:
        return await content.readany(), ""
    except (*_UPSTREAM_ERRORS, OSError):
        # Once the connection has broken, the public methods withhold the bytes that are still buffered.
        return content._read_nowait(-1), "The upstream closed the connection before the response ended."


def _list_end_to_end_headers(headers: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    excluded = _HOP_BY_HOP_HEADERS | {name.strip() for name in headers.get("Connection", "").lower().split(",")}
    return ((name, value) for name, value in headers.items() if name.lower() not in excluded)


def _describe_error(error: Exception) -> str:
    """Describe `error` without its message, which may contain the URL."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name was not resolved"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "it closed the connection"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return type(error).__name__


def _build_error_response(status: int, message: str) -> web.Response:
    error = {"type": "proxy_error", "message": f"decision-explorer record: {message}"}
    return web.json_response({"error": error}, status=status)
