"""What `record` adds to the first byte, and its memory over many calls.

The client, the proxy and a mock upstream are three processes. Each call is made directly and through
the proxy in alternation, so that both see the same load.
"""

import asyncio
import json
import multiprocessing
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import psutil

from tests.benchmarks.timing import format_duration, print_heading, print_row
from tests.support.recording import (
    DONE_EVENT,
    build_chat_request,
    encode_chat_chunk,
    run_recorder,
    run_upstream,
    start_stream,
)

_CHUNK_COUNT = 40
_TOKEN_INTERVAL_SECONDS = 0.02
_PROMPT = "word " * 1600  # 8 kB
_MEMORY_STAGES = (1000, 4000, 5000)  # calls


async def _stream_reply(request):
    body = await request.json()
    response = await start_stream(request)
    for _ in range(_CHUNK_COUNT):
        await response.write(encode_chat_chunk(content=body["user"]))
        await asyncio.sleep(body["interval"])
    await response.write(encode_chat_chunk("stop") + DONE_EVENT)
    await response.write_eof()
    return response


def _serve_upstream(connection):
    async def serve():
        async with run_upstream(_stream_reply) as origin:
            connection.send(origin)
            await asyncio.Future()

    asyncio.run(serve())


async def _time_first_byte(client, origin, name, interval):
    body = json.dumps(build_chat_request(_PROMPT, user=f"{name} ", interval=interval)).encode()
    start = time.perf_counter()
    async with client.post(f"{origin}/v1/chat/completions", data=body) as response:
        await response.content.readany()
        seconds = time.perf_counter() - start
        await response.read()
    return seconds


async def _run_streams(client, origin, stream_count, call_count, interval, stagger=0.0):
    """Return the times to the first byte of `call_count` calls on each of `stream_count` connections."""

    async def run_calls(index):
        await asyncio.sleep(index * stagger)
        return [await _time_first_byte(client, origin, f"{index}.{n}", interval) for n in range(call_count)]

    return [seconds for times in await asyncio.gather(*map(run_calls, range(stream_count))) for seconds in times]


async def _measure_latency(client, upstream, proxy):
    print_heading("Time to the first byte", "Load", "Direct", "Recorded", "Added, median", "Added, 95th percentile")
    stagger = _CHUNK_COUNT * _TOKEN_INTERVAL_SECONDS / 50
    for description, *load in [
        ("1 stream of 1,000 tokens/s", 1, 10, 0.001),
        ("50 streams of 50 tokens/s", 50, 2, _TOKEN_INTERVAL_SECONDS, stagger),
        ("50 streams, all started at once", 50, 1, _TOKEN_INTERVAL_SECONDS),
    ]:
        direct, recorded = [], []
        for _ in range(5):
            direct += await _run_streams(client, upstream, *load)
            recorded += await _run_streams(client, proxy, *load)
        tails = [quantiles(times, n=20)[-1] for times in (direct, recorded)]
        figures = median(direct), median(recorded), median(recorded) - median(direct), tails[1] - tails[0]
        print_row(description, *map(format_duration, figures))


async def _measure_memory(client, recorder):
    print_heading("Memory of `record`, with 50 streams at a time", "Calls", "Resident", "Log")
    total = 0
    for count in _MEMORY_STAGES:
        await _run_streams(client, recorder.origin, 50, count // 50, 0)
        total += count
        sizes = psutil.Process(recorder.process.pid).memory_info().rss, recorder.path.stat().st_size
        print_row(f"{total:,}", *(f"{size / 1e6:.1f} MB" for size in sizes))
    calls = recorder.read_calls()
    assert len(calls) == total
    for call in calls:
        assert call["response"]["choices"][0]["message"]["content"] == call["request"]["user"] * _CHUNK_COUNT


async def _measure_proxy(upstream, directory):
    async with aiohttp.ClientSession() as client:
        with run_recorder(f"{upstream}/v1", directory / "latency.jsonl") as recorder:
            await _measure_latency(client, upstream, recorder.origin)
        with run_recorder(f"{upstream}/v1", directory / "memory.jsonl") as recorder:
            await _measure_memory(client, recorder)


def run_benchmarks(directory):
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    server = context.Process(target=_serve_upstream, args=(sender,))
    server.start()
    sender.close()
    try:
        with tempfile.TemporaryDirectory(dir=directory) as log_directory:  # `record` would append to an old log
            asyncio.run(_measure_proxy(receiver.recv(), Path(log_directory)))
    finally:
        server.kill()
        server.join()
