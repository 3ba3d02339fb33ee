"""The `record` command. `cli` imports this module, so its slow imports are deferred."""

import sys
from contextlib import closing, suppress
from pathlib import Path

import click

from explorer.commands import flags
from explorer.errors import UserError


@click.command(cls=flags.Command)
@click.option("--upstream", required=True, metavar="URL", help="The server's base URL, such as http://host:8000/v1.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8100, metavar="N", help="By default 8100; 0 picks a free one."
)
@click.option(
    "--output", "-o", type=flags.FILE_PATH, default="calls.jsonl", help="The log to append to; by default calls.jsonl."
)
def record(upstream: str, port: int, output: Path) -> None:
    """Record an agent's calls to a model server, as a reverse proxy.

    Set the agent's base URL to http://127.0.0.1:8100/v1. Chat completions, Responses and Anthropic
    messages are appended to the log, a line each. No model is loaded.
    """
    import asyncio

    from explorer.formatting import format_count
    from explorer.paths import expand_user
    from explorer.recording.log_file import create_log
    from explorer.recording.recorder import Recorder
    from explorer.recording.server import LISTEN_HOST, bind_socket, serve_until_signal
    from explorer.recording.upstream import Upstream

    target, path = Upstream.from_text(upstream), expand_user(output)
    if target.is_loopback_port(port):
        raise UserError(f"--upstream and --port are both port {port}, so calls would loop. Choose another --port.")
    with bind_socket(port) as listener, closing(Recorder(path, _print_notice)) as recorder:
        create_log(path)
        base_url = f"http://{LISTEN_HOST}:{listener.getsockname()[1]}/v1"
        greeting = f"Recording to {output}. Set the agent's base URL to {base_url} and stop with Ctrl-C."
        signal_number = asyncio.run(serve_until_signal(listener, target, recorder, lambda: _print_notice(greeting)))
    _print_notice(f"Recorded {format_count(recorder.recorded_count, 'call')} to {output}.")
    for reason, count in recorder.unrecorded_counts.items():
        _print_notice(f"{format_count(count, 'call')} not recorded: {reason}")
    sys.exit(128 + signal_number)


def _print_notice(text: str) -> None:
    from explorer.formatting import escape_text

    with suppress(OSError):  # standard error may be on the full disk, or closed
        print(escape_text(text), file=sys.stderr, flush=True)
