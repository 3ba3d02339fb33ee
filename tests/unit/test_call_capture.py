"""Stream reassembly, against the API clients' own; decompression, limits and redaction."""

import gzip
import json
import zlib
from itertools import pairwise

import anthropic
import httpx2
import openai
import pytest
from compression import zstd
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from explorer.errors import UserError
from explorer.recording.bodies import MAX_BODY_BYTES, UnrecordableError, filter_accept_encoding
from explorer.recording.capture import CallCapture
from explorer.recording.redaction import REDACTED, list_secrets
from explorer.recording.streams import create_assembler
from explorer.recording.upstream import Upstream, is_local_host
from tests.support.recording import (
    DONE_EVENT,
    build_chat_request,
    build_chat_response,
    encode_chat_chunk,
    encode_event,
)

SSE = {"Content-Type": "text/event-stream"}
KEY = "Zq81mVt03LkPw7Hx"
MESSAGES = build_chat_request()["messages"]


def encode_call_delta(finish_reason=None, **call):
    return encode_chat_chunk(finish_reason, tool_calls=[call])


CHAT_STREAM = b"".join(
    [
        b": keep-alive\n\n",
        encode_chat_chunk(role="assistant", content=""),
        encode_chat_chunk(index=1, role="assistant", content="Other"),
        encode_chat_chunk(reasoning_content="Hm"),
        encode_chat_chunk(reasoning_content="m."),
        encode_chat_chunk(content="Café \u2028"),
        encode_chat_chunk(content="🙂"),
        encode_call_delta(index=0, id="a", type="function", function={"name": "ping", "arguments": ""}),
        encode_call_delta(index=1, id="b", type="function", function={"name": "stop", "arguments": "{"}),
        encode_call_delta(index=0, function={"arguments": '{"host":'}),
        encode_call_delta(index=1, function={"arguments": "}"}),
        encode_call_delta(index=0, function={"arguments": ' "db"}'}),
        encode_chat_chunk("stop", index=1),
        encode_chat_chunk("tool_calls"),
        encode_event({"object": "chat.completion.chunk", "choices": [], "usage": {"prompt_tokens": 9}}),
        DONE_EVENT,
    ]
)


def list_block_events(index, block, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": block},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def build_messages_stream(*argument_pieces):
    start = {"id": "m1", "type": "message", "role": "assistant", "model": "m", "content": []}
    events = [
        {"type": "message_start", "message": start | {"usage": {"input_tokens": 9, "output_tokens": 1}}},
        {"type": "ping"},
        *list_block_events(
            0,
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": "Hm"},
            {"type": "thinking_delta", "thinking": "m."},
            {"type": "signature_delta", "signature": "c2ln"},
        ),
        *list_block_events(
            1,
            {"type": "text", "text": ""},
            {"type": "text_delta", "text": "Café "},
            {"type": "citations_delta", "citation": {"type": "char_location", "cited_text": "x"}},
            {"type": "text_delta", "text": "🙂"},
        ),
        *list_block_events(
            2,
            {"type": "tool_use", "id": "a", "name": "ping", "input": {}},
            *({"type": "input_json_delta", "partial_json": piece} for piece in argument_pieces),
        ),
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use", "stop_sequence": None},
            "usage": {"input_tokens": None, "output_tokens": 20},
        },
        {"type": "message_stop"},
    ]
    return b"".join(map(encode_event, events))


def list_responses_events(has_final_output=True):
    call = {"type": "function_call", "id": "f1", "call_id": "a", "name": "ping", "arguments": '{"host": "db"}'}
    part = {"type": "output_text", "text": "Café", "annotations": []}
    message = {"type": "message", "id": "m1", "role": "assistant", "content": [part]}
    response = {"id": "r1", "object": "response", "model": "m", "error": None}
    final = response | {"status": "completed", "output": [message, call] if has_final_output else None}
    position = {"output_index": 0, "content_index": 0, "item_id": "m1"}
    return [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": message | {"content": []}},
        {"type": "response.content_part.added", "part": part | {"text": ""}, **position},
        {"type": "response.output_text.delta", "delta": "Ca", "logprobs": [], **position},
        {"type": "response.output_text.delta", "delta": "fé", "logprobs": [], **position},
        {"type": "response.output_item.done", "output_index": 0, "item": message},
        {"type": "response.output_item.added", "output_index": 1, "item": call | {"arguments": ""}},
        {"type": "response.function_call_arguments.delta", "output_index": 1, "item_id": "f1", "delta": '{"host"'},
        {"type": "response.output_item.done", "output_index": 1, "item": call},
        {"type": "response.completed", "response": final},
    ]


def capture_call(*chunks, path="/chat/completions", headers=SSE, status=200, request=None, secrets=()):
    capture = CallCapture(create_assembler(path), "", secrets)
    capture.add_request_chunk(json.dumps(request or build_chat_request()).encode())
    capture.add_response_headers(status, headers)
    for chunk in chunks:
        capture.add_response_chunk(chunk)
    return json.loads(capture.build_line().decode())


def capture_json(response, **options):
    return capture_call(json.dumps(response).encode(), headers={}, **options)


def create_client(client_type, stream):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=SSE, content=stream))
    return client_type(api_key="none", base_url="http://127.0.0.1", http_client=httpx2.Client(transport=transport))


def drop_nulls(value):
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    return list(map(drop_nulls, value)) if isinstance(value, list) else value


def dump_model(model):
    return drop_nulls(model.to_dict(mode="json", warnings=False))


def test_a_chat_stream_is_reassembled_as_the_openai_client_does():
    with create_client(openai.OpenAI, CHAT_STREAM).chat.completions.stream(model="m", messages=MESSAGES) as stream:
        expected = dump_model(stream.get_final_completion())
    for call in expected["choices"][0]["message"]["tool_calls"]:
        call.pop("index", None)  # an unstreamed response has none
    call = capture_call(CHAT_STREAM)
    assert list(call) == ["request", "response"]
    assert drop_nulls(call["response"]) == expected


def test_a_messages_stream_is_reassembled_as_the_anthropic_client_does():
    body = build_messages_stream("", '{"host":', ' "db"}')
    with create_client(anthropic.Anthropic, body).messages.stream(model="m", messages=MESSAGES, max_tokens=9) as stream:
        expected = dump_model(stream.get_final_message())
    call = capture_call(body, path="/v1/messages")
    assert "error" not in call and drop_nulls(call["response"]) == expected
    assert expected["content"][2]["input"] == {"host": "db"}


@pytest.mark.parametrize("has_final_output", [True, False])
def test_a_responses_stream_is_reassembled_as_the_openai_client_does(has_final_output):
    body = b"".join(map(encode_event, list_responses_events(has_final_output)))
    with create_client(openai.OpenAI, body).responses.stream(model="m", input="Up?") as stream:
        expected = dump_model(stream.get_final_response())
    call = capture_call(body, path="/v1/responses")
    assert "error" not in call and drop_nulls(call["response"]) == expected


@settings(max_examples=60)
@given(st.data(), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sampled_from(["identity", "gzip", "deflate", "zstd"]))
def test_chunk_boundaries_line_endings_and_compression_change_nothing(data, line_ending, encoding):
    compress = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}[encoding]
    body = compress(CHAT_STREAM.replace(b"\n", line_ending))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=40))), len(body)]
    chunks = (body[start:end] for start, end in pairwise(cuts))
    assert capture_call(*chunks, headers=SSE | {"Content-Encoding": encoding}) == capture_call(CHAT_STREAM)


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("deflate", zlib.compress(CHAT_STREAM, wbits=-15)),
        ("gzip", gzip.compress(CHAT_STREAM[:99]) + gzip.compress(CHAT_STREAM[99:])),
        ("zstd", zstd.compress(CHAT_STREAM[:99]) + zstd.compress(CHAT_STREAM[99:])),
    ],
    ids=["raw deflate", "gzip members", "zstd frames"],
)
def test_variants_of_compression_are_read(encoding, body):
    assert capture_call(body, headers=SSE | {"Content-Encoding": encoding}) == capture_call(CHAT_STREAM)


@pytest.mark.parametrize(
    ("encoding", "body", "reason"),
    [
        ("gzip", gzip.compress(b" " * 2**20) * (MAX_BODY_BYTES // 2**20 + 1), "over the limit"),
        ("zstd", zstd.compress(b" " * 2**20) * (MAX_BODY_BYTES // 2**20 + 1), "over the limit"),
        ("gzip", b"plain", "not valid gzip"),
        ("br", b"{}", "Content-Encoding"),
    ],
    ids=["large gzip", "large zstd", "corrupt", "brotli"],
)
def test_a_body_that_cannot_be_decompressed_is_not_recorded(encoding, body, reason):
    with pytest.raises(UnrecordableError, match=reason):
        capture_call(body, headers={"Content-Encoding": encoding})


def test_only_readable_encodings_are_offered():
    assert filter_accept_encoding("gzip, br;q=0.9, ZSTD;q=0.5, *") == "gzip, ZSTD;q=0.5"
    assert filter_accept_encoding("br") == "identity"


@pytest.mark.parametrize("index", [{}, {"index": 0}], ids=["no index", "one index"])
def test_calls_without_distinct_indices_are_separated_by_their_ids(index):
    call = capture_call(
        encode_call_delta(id="a", function={"name": "ping", "arguments": "{"}, **index),
        encode_call_delta(id="a", function={"name": "ping", "arguments": "}"}, **index),
        encode_call_delta(id="b", function={"name": "ping", "arguments": "["}, **index),
        encode_call_delta("tool_calls", id="", function={"arguments": "]"}, **index),
    )
    assert call["response"]["choices"][0]["message"]["tool_calls"] == [
        {"id": "a", "function": {"name": "ping", "arguments": "{}"}},
        {"id": "b", "function": {"name": "ping", "arguments": "[]"}},
    ]


@pytest.mark.parametrize(("pieces", "expected"), [([""], {}), (['{"host": ', "db"], '{"host": db')])
def test_empty_and_malformed_tool_input_is_kept(pieces, expected):
    assert capture_call(build_messages_stream(*pieces), path="/messages")["response"]["content"][2]["input"] == expected


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/chat/completions", CHAT_STREAM[: CHAT_STREAM.index(b'"stop"}')]),
        ("/messages", build_messages_stream("{}").partition(b"stop_reason")[0]),
        ("/responses", b"".join(map(encode_event, list_responses_events()[:-2]))),
        ("/responses", b"".join(map(encode_event, list_responses_events()[:-2])) + DONE_EVENT),
    ],
    ids=["chat", "messages", "responses", "responses with [DONE]"],
)
def test_a_truncated_stream_is_a_failed_call_with_what_arrived(path, body):
    call = capture_call(body, path=path)
    assert (call["status"], call["error"]) == (200, "The stream ended before its final event.")
    assert "Café" in str(call["response"]) and "ping" in str(call["response"])


@pytest.mark.parametrize(
    ("path", "event"),
    [
        ("/chat/completions", {"error": {"message": "Overloaded"}}),
        ("/messages", {"type": "error", "error": {"message": "Overloaded"}}),
        ("/responses", {"type": "error", "message": "Overloaded"}),
        ("/responses", {"type": "response.failed", "response": {"error": {"message": "Overloaded"}}}),
    ],
)
def test_an_error_event_is_a_failed_call(path, event):
    call = capture_call(encode_event(event), path=path)
    assert (call["status"], call["error"]["message"]) == (200, "Overloaded")


@pytest.mark.parametrize("event", [b"data: {broken\n\n", b'data: {"choices": [3]}\n\n'])
def test_a_stream_with_a_malformed_event_is_not_logged_as_whole(event):
    assert "malformed event" in capture_call(event, CHAT_STREAM)["error"]


def test_surrogates_and_infinities_are_written_as_valid_json():
    template = b'data: {"choices": [{"delta": {"content": "%s"}, "score": -Infinity}]}\n\n'
    call = capture_call(template % rb"\ud83d", template % rb"\ude42\ud83d", DONE_EVENT)
    choice = call["response"]["choices"][0]
    assert (choice["message"]["content"], choice["score"]) == ("🙂\ufffd", None)


def test_credential_fields_are_redacted_at_any_depth():
    request = build_chat_request(
        api_key="one",
        metadata={"AWS_SECRET_ACCESS_KEY": "two", "nested": [{"refreshToken": "three"}]},
        tools=[{"type": "mcp", "server_url": "https://mcp.example/four", "headers": {"X-Id": "five"}}],
        mcp_servers=[{"type": "url", "name": "m", "url": "https://mcp.example/six", "authorization_token": "seven"}],
    )
    text = json.dumps(capture_json(build_chat_response() | {"password": "eight"}, request=request))
    assert text.count(REDACTED) == 8
    assert not any(word in text for word in ["one", "two", "three", "four", "five", "six", "seven", "eight"])


def test_what_the_model_read_and_wrote_is_not_redacted():
    schema = {"type": "object", "properties": {"password": {"type": "string"}, "api_key": {"type": "string"}}}
    request = build_chat_request(
        "Is the queue EMPTY? See https://status.example and password: swordfish",
        tools=[{"function": {"name": "log_in", "parameters": schema}}, {"name": "log_in", "input_schema": schema}],
        max_tokens=5,
        prompt_cache_key="cache-1",
        chat_template_kwargs={"bos_token": "<s>"},
    )
    response = {
        "content": [{"type": "tool_use", "name": "look_up", "input": {"key": "order-1"}}],
        "logprobs": [{"token": "Yes", "logprob": -0.1}],
    }
    assert capture_json(response, request=request, secrets=["EMPTY"]) == {"request": request, "response": response}


@pytest.mark.parametrize(
    "fields",
    [
        {"Authorization": f"Bearer {KEY}"},
        {"Authorization": "Basic dXNlcjpacTgxbVZ0MDNMa1B3N0h4"},
        {"x-api-key": KEY},
        {"Cookie": f"theme=dark; session={KEY}"},
        {"key": KEY},
    ],
)
def test_a_key_from_a_header_or_the_query_is_redacted_everywhere(fields):
    request, response = build_chat_request(f"Is {KEY} valid?"), build_chat_response(f"{KEY} is.")
    call = capture_json(response, request=request, secrets=list_secrets(fields.items()))
    assert call["request"] == build_chat_request(f"Is {REDACTED} valid?")
    assert call["response"] == build_chat_response(f"{REDACTED} is.")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Incorrect key sk-proj-****abcd here", "Incorrect key [redacted] here"),
        ("short is not valid", "[redacted] is not valid"),
        ("got {'api_key': 'other'}", "got {'api_key': '[redacted]'}"),
        ("Authorization: Bearer other", "Authorization: Bearer [redacted]"),
        ("See https://host.example/v1?sig=1 now", "See [redacted] now"),
        ("Cannot POST /v1/chat/completions?sig=1", "Cannot POST [redacted]"),
    ],
)
def test_errors_lose_keys_and_urls(message, expected):
    call = capture_json({"error": {"message": message}}, status=401, secrets=["short"])
    assert (call["response"], call["status"], call["error"]) == (None, 401, {"message": expected})


@pytest.mark.parametrize(
    ("base", "target", "expected"),
    [
        ("/v1", "/v1/models?a=%2F+b", "/v1/models?a=%2F+b"),
        ("/v1/", "/health", "/health"),
        ("", "/v1/messages", "/v1/messages"),
        ("/api/v1", "/v1/responses", "/api/v1/responses"),
        ("/v1beta/openai", "/v1/chat/completions", "/v1beta/openai/chat/completions"),
        ("/v1", "http://other.example/v1/models", "/v1/models"),
    ],
)
def test_paths_are_mapped_onto_the_upstream(base, target, expected):
    url = Upstream.from_text(f"https://host.example:8443{base}").build_url(URL(target, encoded=True))
    assert str(url) == f"https://host.example:8443{expected}"


@pytest.mark.parametrize(
    "text", ["", "host:80", "ftp://host", "http://", "http://h:x", f"http://u:{KEY}@h", f"http://h?key={KEY}"]
)
def test_an_invalid_upstream_is_refused_without_quoting_it(text):
    with pytest.raises(UserError, match="--upstream") as error:
        Upstream.from_text(text)
    assert KEY not in str(error.value)


def test_only_local_host_names_are_accepted():
    assert all(map(is_local_host, ["127.0.0.1:8100", "localhost:8100", "[::1]:1", "host.docker.internal:8100"]))
    assert not any(map(is_local_host, ["page.example:8100", "127.0.0.1.page.example"]))


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/messages/count_tokens", "/v1/threads/t1/messages"])
def test_other_endpoints_are_not_recorded(path):
    assert create_assembler(path) is None
