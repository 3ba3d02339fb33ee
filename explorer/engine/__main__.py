"""The worker process.

Its argument is the file descriptor of its socket. The first message is a `ModelSpec`.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from explorer.core.events import Event, QueryResult
from explorer.core.model import ModelInfo
from explorer.engine.scheduler import Scheduler


def _receive_queries(connection: Connection, scheduler: Scheduler) -> None:
    with suppress(EOFError, OSError):
        while True:
            scheduler.submit_query(*connection.recv())
    # The screen is gone: free the GPU now, and end any process that a tool has started.
    os.killpg(os.getpid(), signal.SIGKILL)


def _avoid_resource_tracker() -> None:
    """Keep numba and tqdm from creating multiprocessing locks, which this process does not need.

    Under forkserver, the default since Python 3.14, the first such lock starts a tracker process.
    If the worker dies, the tracker's warning follows the real cause in the worker's log.
    """
    from tqdm import tqdm

    multiprocessing.set_start_method("spawn")  # under which numba takes no lock
    tqdm.set_lock(threading.RLock())


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    spec = connection.recv()
    send_lock = threading.Lock()  # downloads report progress from their own threads

    def send_event(number: int, event: Event) -> None:
        if isinstance(event, QueryResult) and isinstance(event.value, ModelInfo):
            gc.freeze()  # or full collections would walk all of transformers, mid-toggle
        with send_lock:
            connection.send((number, event))

    scheduler = Scheduler(send_event)
    threading.Thread(target=_receive_queries, args=(connection, scheduler), daemon=True).start()

    _avoid_resource_tracker()
    # Imported only now, so that a closed socket is noticed during these slow imports too.
    from explorer.engine.core import EngineCore
    from explorer.model.interventions.hook_dispatch import use_pause_callback
    from explorer.model.kernels.precision import use_exact_arithmetic

    # The process is ours, so its settings need not be put back after each query.
    with use_exact_arithmetic(), use_pause_callback(scheduler.yield_control):
        scheduler.serve_forever(EngineCore(spec).run_query)


main()
