"""Writes captured calls on a thread, and counts and reports those that it cannot write."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from explorer.errors import UserError
from explorer.recording.bodies import UnrecordableError
from explorer.recording.capture import CallCapture
from explorer.recording.log_file import append_line

_WRITE_TIMEOUT_SECONDS = 5


class Recorder:
    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        self.recorded_count = 0
        self.unrecorded_counts: Counter[str] = Counter()  # by reason
        self._path, self._notify = path, notify
        self._write_error = ""
        self._executor = ThreadPoolExecutor(max_workers=1)

    async def record_call(self, capture: CallCapture, interruption: str = "") -> None:
        """Wait until the call is written. After a timeout or a cancellation, the write continues."""
        future = asyncio.get_running_loop().run_in_executor(self._executor, self._write_call, capture, interruption)
        await asyncio.wait([future], timeout=_WRITE_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._executor.shutdown()

    def _write_call(self, capture: CallCapture, interruption: str) -> None:
        try:
            append_line(self._path, capture.build_line(interruption))
        except UserError as error:
            self.unrecorded_counts[str(error)] += 1
            if self._write_error != str(error):
                self._write_error = str(error)
                self._notify(f"{error} Calls are still forwarded, but not recorded.")
        except UnrecordableError as error:
            self._count_unrecorded(str(error))
        except Exception as error:  # such as nesting past the recursion limit; the message may quote a body
            self._count_unrecorded(f"the call cannot be stored as JSON ({type(error).__name__}).")
        else:
            self.recorded_count += 1
            if self._write_error:
                self._write_error = ""
                self._notify("Recording again.")

    def _count_unrecorded(self, reason: str) -> None:
        self.unrecorded_counts[reason] += 1
        count = self.unrecorded_counts[reason]
        if count.bit_count() == 1:  # at powers of two, so that notices cannot fill an unread pipe
            self._notify(f"Forwarded but not recorded ({count:,} so far): {reason}")
