"""Exit statuses for errors and signals. Status 1 is reserved for a failed `check` or `verify`."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from explorer.commands.flags import Group
from explorer.errors import UserError


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """Exit with 130 on Ctrl-C, and with 141 if the reader of stdout or stderr has closed it."""
    try:
        try:
            yield
        except SystemExit:  # a short result is still buffered, so EPIPE has not occurred yet
            if sys.stdout is not None:
                sys.stdout.flush()
            raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The interpreter flushes both streams at exit, and exits with 120 if that fails.
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(null_descriptor, descriptor)
        sys.exit(128 + signal.SIGPIPE)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print one message, and exit with 2 for a `UserError` or with 3 for any other exception."""
    try:
        yield
    except UserError as error:
        from explorer.formatting import escape_text

        print(f"Error: {escape_text(str(error))}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        raise
    except Exception as error:
        from explorer.logs import write_log

        print(f"Unexpected fault: {error!a}. {write_log(traceback.format_exc())}", file=sys.stderr)
        sys.exit(3)


class SignalAwareGroup(Group):
    """Handles `KeyboardInterrupt` and EPIPE before `click.Command.main`, which exits with 1."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with exit_on_signal():  # --help and --version print here
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with exit_on_signal():
            return super().invoke(ctx)
