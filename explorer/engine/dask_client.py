"""The transport for batch work: a Dask cluster, with one model in each worker process."""

import gc
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from explorer.analysis.query import ModelInfoQuery, Query
from explorer.core.events import Failure, ignore_event
from explorer.core.model import ModelInfo, ModelSpec
from explorer.engine.client import EngineClient, EventHandler, capture_result, raise_failure
from explorer.engine.core import EngineCore
from explorer.errors import UserError
from explorer.model.loading.components import resolve_components

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.02
_QUERIES_PER_WORKER = 2  # one running and one queued, which bounds memory
_WORKER_OPTIONS = "--nthreads 1 --no-nanny --memory-limit 0"  # a nanny sets OMP_NUM_THREADS=1


class _CoreCache:
    """A worker process's one model, which is kept between runs while its files are unchanged."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._core: EngineCore | None = None
        self._run_id = ""

    def get_core(self, spec: ModelSpec, run_id: str) -> EngineCore:
        """Return an `EngineCore` for `spec`. The cached one is validated once for each `run_id`."""
        if self._core is None or (run_id != self._run_id and not _is_current(self._core, spec)):
            self._core = EngineCore(spec)
            gc.collect()  # free the previous model before this one loads
        self._run_id = run_id
        return self._core


def _is_current(core: EngineCore, spec: ModelSpec) -> bool:
    """Return whether `core` holds what loading `spec` would give now."""
    if core.spec != spec or core.context is None or spec.functions:  # --tool files have no revision
        return False
    try:
        return core.context.info.revision == resolve_components(spec, ignore_event).compute_revision(ignore_event)
    except (OSError, ValueError):  # an incomplete checkpoint, for which loading names the cause
        return False


_core_cache = _CoreCache()


def _run_query(spec: ModelSpec, run_id: str, query: Query[Any]) -> tuple[Any, ModelInfo]:
    with _core_cache.lock:
        core = _core_cache.get_core(spec, run_id)
        return core.run_query(query), core.run_query(ModelInfoQuery())


class DaskClient(EngineClient):
    """Delivers only each request's last event. Dask reruns the queries of a worker that dies."""

    max_pending_queries = _QUERIES_PER_WORKER

    def __init__(self, address: str, spec: ModelSpec, notify: Callable[[str], None]) -> None:
        """`notify` receives a message when the cluster has no worker."""
        super().__init__()
        try:
            import distributed
        except ImportError as error:
            raise UserError("--scheduler needs Dask. Install this package with its `cluster` extra.") from error
        try:
            self.client = distributed.Client(address, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise UserError(f"No Dask scheduler answers at {address}. Start one with `dask scheduler`.") from error
        self._distributed, self._address = distributed, address
        self._spec, self._notify = spec, notify
        self._model: ModelInfo | None = None
        self._run_id = uuid.uuid4().hex
        self._futures: dict[int, Any] = {}  # by request number
        self._worker_count, self._counted_at = 1, 0.0

    def submit_query(self, query: Query[Any]) -> int:
        with self._report_lost_connection():
            future = self.client.submit(_run_query, self._spec, self._run_id, query, pure=False)
        self._futures[number := next(self._request_numbers)] = future
        return number

    def cancel_request(self, number: int) -> None:
        self._futures.pop(number, None)  # Dask cancels a task whose future has no references

    def receive_events(self, on_event: EventHandler) -> None:
        with self._report_lost_connection():
            while not (ready := [n for n, future in self._futures.items() if future.done()]):
                self._update_worker_count()
                time.sleep(_POLL_SECONDS)
            event = capture_result(self._collect_result, self._futures.pop(ready[0]))
            if isinstance(event, Failure) and self.client.status != "running":
                raise_failure(event)  # a lost connection cancels every future
        on_event(ready[0], event)

    def close(self) -> None:
        if self.client.status == "connecting":  # Dask logs a traceback if that is cancelled
            logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self.client.close()

    @contextmanager
    def _report_lost_connection(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Dask raises several types, depending on the call in progress
            if self.client.status == "running" and not isinstance(error, self._distributed.comm.CommClosedError):
                raise
            raise UserError(
                f"The connection to the Dask scheduler at {self._address} was lost. "
                "Restart it, and run the command again to continue."
            ) from error

    def _update_worker_count(self) -> None:
        """Query the scheduler for its worker count, at most once a second."""
        if time.monotonic() - self._counted_at > 1:
            previous_count, self._worker_count = self._worker_count, len(self.client.nthreads())
            self._counted_at = time.monotonic()
            self.max_pending_queries = _QUERIES_PER_WORKER * max(1, self._worker_count)
            if previous_count and not self._worker_count:
                self._notify(f"The cluster has no worker. Waiting for: dask worker {self._address} {_WORKER_OPTIONS}")

    def _collect_result(self, future: Any) -> Any:
        try:
            result, model = future.result()
        except (self._distributed.KilledWorker, CancelledError) as error:
            raise UserError(f"The cluster gave up on a prompt: {error}. Run the command again to continue.") from error
        first = self._model = self._model or model
        if not first.has_same_weights(model):
            raise UserError(
                f"The workers hold different versions of {model.name}: {first.revision} "
                f"({first.precision}) and {model.revision} ({model.precision}). Name one with "
                "--revision, or give them all the same folder."
            )
        return result
