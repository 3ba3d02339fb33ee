"""A `record` process, and the streams of a mock upstream."""

import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

RECORD_COMMAND = [sys.executable, "-m", "explorer", "record"]
DONE_EVENT = b"data: [DONE]\n\n"


@dataclass
class RecorderProcess:
    process: subprocess.Popen
    origin: str
    path: Path

    def read_calls(self):
        return [json.loads(line) for line in self.path.read_bytes().splitlines()]

    def stop(self):
        """Send SIGTERM, and return the rest of standard error."""
        self.process.terminate()
        return self.process.communicate(timeout=30)[1]


@contextmanager
def run_recorder(upstream, path, environment=None):
    command = [*RECORD_COMMAND, "--upstream", upstream, "--port", "0", "--output", str(path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            greeting = process.stderr.readline()
            origin = re.search(r"http://127\.0\.0\.1:\d+", greeting)
            assert origin, greeting
            yield RecorderProcess(process, origin[0], path)
        finally:
            process.kill()


@asynccontextmanager
async def run_upstream(handler):
    """Serve `handler` on loopback, and yield the origin."""
    server = web.Server(handler, auto_decompress=False, handler_cancellation=True, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def start_stream(request, **headers):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **headers})
    await response.prepare(request)
    return response


def encode_event(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


def encode_chat_chunk(finish_reason=None, index=0, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return encode_event(
        {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    )


def build_chat_request(question="Is the service up?", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": question}], **fields}


def build_chat_response(content="Yes.", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
