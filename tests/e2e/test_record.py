"""A `record` process between a client and a mock upstream, all on loopback."""

import asyncio
import gzip
import json
import os
import resource
import socket
import subprocess
from contextlib import AsyncExitStack
from io import BytesIO
from pathlib import Path

import aiohttp
import psutil
import pytest
from aiohttp import web

from explorer.errors import UserError
from explorer.recording.bodies import MAX_BODY_BYTES
from explorer.recording.log_file import append_line, create_log
from tests.support.recording import (
    DONE_EVENT,
    RECORD_COMMAND,
    build_chat_request,
    build_chat_response,
    encode_chat_chunk,
    run_recorder,
    run_upstream,
    start_stream,
)

CHAT = "/v1/chat/completions"
KEY = "Zq81mVt03LkPw7Hx"
FIRST_CHUNK = encode_chat_chunk(content="Partial")


@pytest.fixture
async def start_proxy(tmp_path):
    """Return a function from an upstream's handler to a recorder and a client of it."""
    async with AsyncExitStack() as stack:

        async def start(handler, environment=None):
            origin = await stack.enter_async_context(run_upstream(handler))
            recorder = stack.enter_context(run_recorder(f"{origin}/v1", tmp_path / "calls.jsonl", environment))
            client = aiohttp.ClientSession(
                recorder.origin,
                headers={"Authorization": f"Bearer {KEY}"},
                auto_decompress=False,
                timeout=aiohttp.ClientTimeout(60),
            )
            return recorder, await stack.enter_async_context(client)

        yield start


async def send_reply(request):
    await request.content.read()
    return web.json_response(build_chat_response())


async def post_question(client, question="Up?"):
    async with client.post(CHAT, json=build_chat_request(question)) as response:
        return response.status, await response.read()


async def wait_for_calls(recorder, count):
    async with asyncio.timeout(60):
        while recorder.path.read_bytes().count(b"\n") < count:
            await asyncio.sleep(0.01)
    return recorder.read_calls()


async def test_50_concurrent_streams_are_unbuffered_whole_and_unmixed(start_proxy):
    # No stream continues until all 50 clients have their first chunk, which buffering would prevent.
    barrier = asyncio.Barrier(100)

    def list_chunks(name):
        pieces = [encode_chat_chunk(content=f"{name}.{index}é ") for index in range(40)]
        return [*pieces, encode_chat_chunk("stop"), DONE_EVENT]

    async def handle_request(request):
        first, *rest = list_chunks((await request.json())["messages"][0]["content"])
        response = await start_stream(request)
        await response.write(first)
        await barrier.wait()
        for chunk in rest:
            for half in (chunk[:70], chunk[70:]):
                await response.write(half)
                await asyncio.sleep(0)
        return response

    async def read_stream(name):
        async with client.post(f"{CHAT}?key={KEY}", json=build_chat_request(name)) as response:
            first = await response.content.readany()
            await barrier.wait()
            assert first + await response.content.read() == b"".join(list_chunks(name))

    recorder, client = await start_proxy(handle_request)
    names = [f"stream{number}" for number in range(50)]
    await asyncio.gather(*map(read_stream, names))
    calls = recorder.read_calls()
    assert len(calls) == 50 and all(list(call) == ["request", "response"] for call in calls)
    assert {
        call["request"]["messages"][0]["content"]: call["response"]["choices"][0]["message"]["content"]
        for call in calls
    } == {name: "".join(f"{name}.{index}é " for index in range(40)) for name in names}
    assert not any(text in recorder.path.read_text() for text in (KEY, "Bearer", "127.0.0.1", "/v1"))
    assert recorder.path.stat().st_mode & 0o777 == 0o600
    assert "torch" not in Path(f"/proc/{recorder.process.pid}/maps").read_text()
    assert recorder.stop().startswith("Recorded 50 calls") and recorder.process.returncode == 143


async def test_bodies_headers_and_statuses_pass_unchanged_to_the_upstream_only(start_proxy):
    seen, misdirected = [], []
    request_body = gzip.compress(json.dumps(build_chat_request()).encode())
    response_body = gzip.compress(json.dumps(build_chat_response(), indent=3).encode())

    async def handle_other_host(request):
        misdirected.append(request.path)
        return web.Response()

    async def handle_request(request):
        seen.append((request.method, request.raw_path, request.headers, await request.read()))
        if request.path == "/v1/responses":
            return web.Response(status=307, headers={"Location": other_origin})
        headers = [("Content-Encoding", "gzip"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
        return web.Response(status=201, body=response_body, headers=headers)

    async with run_upstream(handle_other_host) as other_origin:
        proxies = dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], other_origin)
        recorder, client = await start_proxy(handle_request, os.environ | proxies | {"no_proxy": "", "NO_PROXY": ""})
        headers = {"Content-Encoding": "gzip", "Accept-Encoding": "gzip, br", "X-Trace": "7"}
        async with client.post(f"{CHAT}?version=1", data=request_body, headers=headers) as response:
            assert (response.status, await response.read()) == (201, response_body)
            assert response.headers.getall("Set-Cookie") == ["a=1", "b=2"]
        for method in ("GET", "HEAD"):
            async with client.request(method, "/v1/models") as response:
                assert (response.status, response.content_length) == (201, len(response_body))
        async with client.post("/v1/responses", json={"input": "Up?"}, allow_redirects=False) as response:
            assert (response.status, response.headers["Location"]) == (307, other_origin)
        async with client.get("/v1/models", headers={"Host": "page.example"}) as response:
            assert response.status == 403

    method, path, forwarded, body = seen[0]
    assert (method, path, body) == ("POST", f"{CHAT}?version=1", request_body)
    assert [forwarded[name] for name in ("Authorization", "X-Trace", "Accept-Encoding")] == [
        f"Bearer {KEY}",
        "7",
        "gzip",
    ]
    assert len(seen) == 4 and not misdirected
    assert recorder.read_calls() == [
        {"request": build_chat_request(), "response": build_chat_response()},
        {"request": {"input": "Up?"}, "response": None, "status": 307, "error": "HTTP status 307, with no body."},
    ]
    listeners = [c.laddr.ip for c in psutil.Process(recorder.process.pid).net_connections() if c.status == "LISTEN"]
    assert listeners == ["127.0.0.1"]


async def test_a_request_body_is_forwarded_before_it_ends(start_proxy):
    has_started, body = asyncio.Event(), json.dumps(build_chat_request()).encode()

    async def handle_request(request):
        first = await request.content.readany()
        has_started.set()
        assert first + await request.content.read() == body
        return web.json_response(build_chat_response())

    async def iter_chunks():
        yield body[:10]
        await has_started.wait()
        yield body[10:]

    recorder, client = await start_proxy(handle_request)
    async with client.post(CHAT, data=iter_chunks()) as response:
        assert await response.json() == build_chat_response()
    assert recorder.read_calls()[0]["request"] == build_chat_request()


async def test_an_upstream_error_reaches_the_client_and_is_logged_without_the_key(start_proxy):
    async def handle_request(request):  # it answers without reading the body
        return web.json_response({"error": {"message": f"{KEY} is over its quota"}}, status=429)

    recorder, client = await start_proxy(handle_request)
    question = "word " * 100_000
    status, body = await post_question(client, question)
    assert (status, json.loads(body)) == (429, {"error": {"message": f"{KEY} is over its quota"}})
    error = {"message": "[redacted] is over its quota"}
    assert recorder.read_calls() == [
        {"request": build_chat_request(question), "response": None, "status": 429, "error": error}
    ]


async def test_an_unreachable_upstream_gives_502(tmp_path):
    with socket.socket() as reserved:  # bound and not listening, so connections are refused
        reserved.bind(("127.0.0.1", 0))
        with run_recorder(f"http://127.0.0.1:{reserved.getsockname()[1]}/v1", tmp_path / "log") as recorder:
            async with aiohttp.ClientSession(recorder.origin) as client:
                status, body = await post_question(client, "word " * 100_000)
    (call,) = recorder.read_calls()
    assert status == call["status"] == 502 and b"Connection refused" in body
    assert call["error"] == "No response from the upstream: Connection refused."


@pytest.mark.parametrize("chunk_count", [1, 3000])
async def test_a_dropped_stream_reaches_the_client_as_dropped(start_proxy, chunk_count):
    async def handle_request(request):
        response = await start_stream(request)
        await response.write(FIRST_CHUNK * chunk_count)
        request.transport.close()
        return response

    recorder, _ = await start_proxy(handle_request)
    reader, writer = await asyncio.open_connection("127.0.0.1", recorder.origin.rpartition(":")[2])
    writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{{}}".encode())
    header, _, body = (await asyncio.wait_for(reader.read(), 60)).partition(b"\r\n\r\n")
    writer.close()
    assert b"chunked" in header and not body.endswith(b"\r\n0\r\n\r\n")
    assert b"".join(body.split(b"\r\n")[1::2]) == FIRST_CHUNK * chunk_count
    (call,) = recorder.read_calls()
    assert (call["status"], call["error"]) == (200, "The upstream closed the connection before the response ended.")
    assert call["response"]["choices"][0]["message"]["content"] == "Partial" * chunk_count


async def test_a_disconnect_closes_the_upstream_and_a_signal_logs_open_calls(start_proxy):
    is_cancelled = asyncio.Event()

    async def handle_request(request):
        await (await start_stream(request)).write(FIRST_CHUNK)
        try:
            await asyncio.Future()
        finally:
            is_cancelled.set()

    recorder, client = await start_proxy(handle_request)
    async with client.post(CHAT, json=build_chat_request()) as response:
        await response.content.readany()
        response.close()
    await asyncio.wait_for(is_cancelled.wait(), 60)
    await wait_for_calls(recorder, 1)
    async with client.post(CHAT, json=build_chat_request()) as response:
        await response.content.readany()
        assert recorder.stop() == f"Recorded 2 calls to {recorder.path}.\n"
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    assert [call["error"] for call in recorder.read_calls()] == [
        "The client disconnected before the response ended.",
        "The recorder was stopped before the response ended.",
    ]


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_sigkill_loses_no_call_that_the_client_saw_end(start_proxy, is_streamed):
    async def send_stream(request):
        await request.content.read()
        await (await start_stream(request)).write(encode_chat_chunk("stop", content="Yes.") + DONE_EVENT)
        await asyncio.Future()  # a client stops at [DONE], before the body ends

    recorder, client = await start_proxy(send_stream if is_streamed else send_reply)
    question = "word " * 1_000_000  # so that a write after the response would lose the race
    async with client.post(CHAT, json=build_chat_request(question)) as response:
        await (response.content.readuntil(DONE_EVENT) if is_streamed else response.read())
        recorder.process.kill()
        recorder.process.wait()
    (call,) = recorder.read_calls()
    assert "error" not in call and call["response"]["choices"][0]["message"]["content"] == "Yes."


async def test_a_failing_write_stops_no_call_and_leaves_no_partial_line(start_proxy):
    recorder, client = await start_proxy(send_reply)
    expected = await post_question(client, "first")
    # As on a full disk, the next write is short and the one after it fails.
    limit = recorder.path.stat().st_size + 20
    original = resource.prlimit(recorder.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(recorder.process.pid, resource.RLIMIT_FSIZE, (limit, original[1]))
    assert [await post_question(client, "lost") for _ in range(3)] == [expected] * 3
    resource.prlimit(recorder.process.pid, resource.RLIMIT_FSIZE, original)
    await post_question(client, "last")
    assert [call["request"]["messages"][0]["content"] for call in recorder.read_calls()] == ["first", "last"]
    error = f"Cannot write {recorder.path}: File too large."
    assert recorder.stop().splitlines() == [
        f"{error} Calls are still forwarded, but not recorded.",
        "Recording again.",
        f"Recorded 2 calls to {recorder.path}.",
        f"3 calls not recorded: {error}",
    ]


async def test_oversized_and_invalid_bodies_are_forwarded_with_a_notice(start_proxy):
    async def handle_request(request):
        size = len(await request.content.read())
        return web.json_response({"size": size, "text": "x" * int(request.query["padding"])})

    recorder, client = await start_proxy(handle_request)
    for body, padding in [(b" " * MAX_BODY_BYTES + b"{}", 0), (b"{}", MAX_BODY_BYTES), (b"not JSON", 0)]:
        async with client.post(CHAT, data=BytesIO(body), params={"padding": padding}) as response:
            assert await response.json() == {"size": len(body), "text": "x" * padding}
    notices = recorder.stop()
    assert recorder.read_calls() == []
    for reason in ("request is over the limit", "response is over the limit", "request is not a whole JSON object"):
        assert f"Forwarded but not recorded (1 so far): the {reason}" in notices


def test_a_port_in_use_is_a_usage_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for upstream, expected in [("http://host.invalid", "Cannot listen"), (f"http://127.0.0.1:{port}", "loop")]:
            command = [*RECORD_COMMAND, "--upstream", upstream, "--port", str(port), "--output", tmp_path / "log"]
            result = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert result.returncode == 2 and expected in result.stderr
    assert not (tmp_path / "log").exists()


def create_file(path, mode, content=b""):
    path.write_bytes(content)
    path.chmod(mode)


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (lambda path: create_file(path, 0o640), "chmod 600"),
        (lambda path: create_file(path, 0o600, b"notes"), "not a JSON Lines log"),
        (lambda path: path.symlink_to(path.with_name("target")), "symbolic link"),
        (lambda path: os.mkfifo(path, 0o600), "not a regular file"),
        (Path.mkdir, "Is a directory"),
    ],
)
def test_only_an_owner_only_regular_log_is_accepted(tmp_path, prepare, expected):
    prepare(tmp_path / "log")
    with pytest.raises(UserError, match=expected):
        create_log(tmp_path / "log")
    assert not (tmp_path / "target").exists()


def test_appending_survives_a_partial_line_and_a_removed_file(tmp_path):
    path = tmp_path / "log"
    create_file(path, 0o600, b'{"cut')
    append_line(path, b"{}\n")
    assert path.read_bytes() == b'{"cut\n{}\n'
    path.unlink()
    append_line(path, b"{}\n")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"{}\n", 0o600)
