"""One call's bodies, collected as they are forwarded and turned into a line of the log."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from explorer.json_stream import MAX_VALUE_BYTES
from explorer.recording.bodies import MAX_STREAM_BYTES, BodyDecoder, UnrecordableError, parse_object
from explorer.recording.events import EventParser
from explorer.recording.redaction import redact_call
from explorer.recording.streams import StreamAssembler

_MAX_ERROR_CHARACTERS = 10_000


class CallCapture:
    """The `add_…` methods raise nothing, so that a failure to record cannot interrupt forwarding."""

    def __init__(self, assembler: StreamAssembler, content_encoding: str, secrets: Iterable[str]) -> None:
        self.status: int | None = None
        self._assembler, self._secrets = assembler, list(secrets)
        self._request, self._response = bytearray(), bytearray()
        self._request_decoder = BodyDecoder("request", content_encoding)
        self._response_decoder = BodyDecoder("response", "")
        self._events: EventParser | None = None
        self._stream_error: Any = None
        self._has_malformed_event = False
        self._problem = ""  # why the call cannot be recorded

    @property
    def has_stream_ended(self) -> bool:
        return self._assembler.has_ended or self._stream_error is not None

    def add_request_chunk(self, chunk: bytes) -> None:
        self._request += self._decode_chunk(self._request_decoder, chunk)

    def add_response_headers(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self._response_decoder = BodyDecoder("response", headers.get("Content-Encoding", ""))
        if headers.get("Content-Type", "").lower().startswith("text/event-stream"):
            self._start_stream()

    def add_response_chunk(self, chunk: bytes) -> None:
        data = self._decode_chunk(self._response_decoder, chunk)
        if self._events is None and not self._response and data.startswith((b"data:", b"event:")):
            self._start_stream()  # under another Content-Type
        if self._events is None:
            self._response += data
        else:
            self._add_events(self._events.parse_chunk(data))

    def build_line(self, interruption: str = "") -> bytes:
        """Return the log's line. `interruption` says why the response did not end, if it did not."""
        if self._problem:
            raise UnrecordableError(self._problem)
        if (request := parse_object(self._request)) is None:
            raise UnrecordableError("the request is not a whole JSON object.")
        response, error = self._parse_body() if self._events is None else self._finish_stream(self._events)
        if response is None and self._events is None and interruption:
            error = interruption
        elif self._events is not None and not (error or self._assembler.is_complete()):
            error = interruption or "The stream ended before its final event."
        call: dict[str, Any] = {"request": request, "response": response}
        call = redact_call(call | ({"status": self.status, "error": error} if error else {}), self._secrets)
        if isinstance(call.get("error"), str):  # truncated after redaction, which needs whole keys
            call["error"] = call["error"][:_MAX_ERROR_CHARACTERS]
        text = json.dumps(call, ensure_ascii=False, allow_nan=False)
        # JSON can spell surrogates: join the pairs that deltas split, and replace the unpaired ones.
        line = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode() + b"\n"
        if len(line) > MAX_VALUE_BYTES:  # the limit of the reader
            raise UnrecordableError(f"the request and response together are over {MAX_VALUE_BYTES >> 20} MB.")
        return line

    def _is_success(self) -> bool:
        return self.status is not None and 200 <= self.status < 300

    def _start_stream(self) -> None:
        if self._is_success():
            self._events, self._response_decoder.limit = EventParser(), MAX_STREAM_BYTES

    def _decode_chunk(self, decoder: BodyDecoder, chunk: bytes) -> bytes:
        try:
            return b"" if self._problem else decoder.decode_chunk(chunk)
        except UnrecordableError as error:
            self._problem, self._request, self._response = str(error), bytearray(), bytearray()
            return b""

    def _add_events(self, events: Iterable[tuple[bytes, bytes]]) -> None:
        for name, data in events:
            if self.has_stream_ended:
                return
            if data.startswith(b"[DONE]"):
                self._assembler.has_ended = True
                continue
            event = parse_object(data) or {}
            if name == b"error" or event.get("error") or event.get("type") == "error":
                self._stream_error = event.get("error") or event or data.decode(errors="replace")
            elif event:
                try:
                    self._assembler.add_event(event)
                except (LookupError, TypeError, AttributeError, RecursionError):
                    self._has_malformed_event = True
            elif name != b"ping" and data.strip() != b"{}":
                self._has_malformed_event = True

    def _finish_stream(self, events: EventParser) -> tuple[dict[str, Any] | None, Any]:
        """Return the reassembled response, and the error that the stream reported or contains."""
        has_malformed_event = self._has_malformed_event  # an event that was cut short does not count
        self._add_events(events.flush_event())
        response = self._assembler.build_response()
        error = self._stream_error or _get_response_error(response or {})
        if not error and has_malformed_event:
            error = "The stream has a malformed event, so the response may lack a part."
        return response, error

    def _parse_body(self) -> tuple[dict[str, Any] | None, Any]:
        body, text = parse_object(self._response), self._response.decode(errors="replace").strip()
        if not self._is_success():
            return None, (body or {}).get("error") or body or text or f"HTTP status {self.status}, with no body."
        if not body:
            return None, f"The response is empty or not a JSON object: {text}"
        return body, _get_response_error(body)


def _get_response_error(response: dict[str, Any]) -> Any:
    return response.get("error") or ("The response's status is failed." if response.get("status") == "failed" else None)
