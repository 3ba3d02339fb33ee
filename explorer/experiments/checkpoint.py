"""Batch results on disk, so that an experiment can resume and uses bounded memory."""

import fcntl
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import numpy as np

from explorer import __version__, paths
from explorer.core.checks import Variant
from explorer.core.model import ModelInfo
from explorer.core.scenario import Prompt
from explorer.errors import UserError
from explorer.files import replace_atomically


def _replace_date(item: Prompt | Variant, date: str) -> Prompt | Variant:
    return item.replace_fields(scenario=item.scenario.replace_fields(date=date))


class Checkpoint:
    """A directory of named records, keyed by the model's weights and an experiment's inputs."""

    def __init__(self, model: ModelInfo, inputs: Sequence[Prompt | Variant], *parameters: int) -> None:
        """The dates in `inputs` are not part of the key, so a run resumes on a later day."""
        digest = hashlib.sha256(msgspec.json.encode((__version__, model.revision, model.is_rounded, parameters)))
        for item in inputs:
            digest.update(msgspec.json.encode(_replace_date(item, "")))
        self._directory = paths.get_checkpoints_directory() / digest.hexdigest()[:24]
        self._inputs = inputs

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and hold its exclusive lock during the block."""
        with ExitStack() as stack:
            try:
                paths.make_private_directory(self._directory)
                lock = stack.enter_context((self._directory / "lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                message = "The same study or check is already running. Wait for it to end."
                raise UserError(message) from error
            except OSError as error:
                raise UserError(
                    f"Cannot write {self._directory}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
                ) from error
            yield

    def delete_files(self) -> None:
        """Delete the checkpoint. Call this only after the experiment's result is saved."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def restore_dates(self) -> tuple[Any, ...]:
        """Return the inputs with the dates of the first run, which a chat template may print."""
        if not self.has_record("dates"):
            self.write_record("dates", [item.scenario.date for item in self._inputs])
        return tuple(
            item if item.scenario.date == date else _replace_date(item, date)
            for item, date in zip(self._inputs, self.read_record("dates", list[str]), strict=True)
        )

    def has_record(self, name: str) -> bool:
        return (self._directory / f"{name}.json").exists()

    def write_record(self, name: str, record: object) -> None:
        with replace_atomically(self._directory / f"{name}.json") as partial:
            partial.write_bytes(msgspec.json.encode(record))

    def read_record(self, name: str, record_type: Any) -> Any:
        data = (self._directory / f"{name}.json").read_bytes()
        return msgspec.json.decode(data, type=record_type)

    def write_array(self, name: str, array: np.ndarray) -> None:
        with replace_atomically(self._directory / f"{name}.npy") as partial, partial.open("wb") as file:
            np.save(file, array)

    def read_array(self, name: str) -> np.ndarray:
        return np.load(self._directory / f"{name}.npy", allow_pickle=False)
