"""SIGHUP and SIGTERM for commands that save their results before they exit."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_TERMINATION_SIGNALS = (signal.SIGHUP, signal.SIGTERM)


@contextmanager
def save_on_exit(save: Callable[[BaseException | None], None]) -> Iterator[None]:
    """Call `save` after the block, with the exception that ended it, if any.

    In the block, SIGHUP and SIGTERM raise `SystemExit(128 + signal)`, as Ctrl-C raises
    `KeyboardInterrupt`. After the first signal, and during `save`, all three are deferred.
    """
    deferred_signals: list[int] = []
    is_deferring = False

    def handle_signal(number: int, _: FrameType | None) -> None:
        nonlocal is_deferring
        if is_deferring:
            deferred_signals.append(number)
        else:
            is_deferring = True
            raise _make_exception(number)

    with _install_handler((signal.SIGINT, *_TERMINATION_SIGNALS), handle_signal):
        try:
            yield
            is_deferring = True
        except BaseException as error:
            is_deferring = True
            save(error)
            raise
        save(None)
    if deferred_signals:
        raise _make_exception(deferred_signals[0])


def _make_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _install_handler(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install `handler`, except for ignored signals, such as SIGHUP under nohup."""
    with ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
