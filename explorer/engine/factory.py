"""Transport selection for commands."""

from collections.abc import Callable

from explorer.core.model import ModelSpec
from explorer.engine.client import EngineClient
from explorer.engine.in_process_client import InProcessClient


def create_client(spec: ModelSpec, scheduler: str | None = None, notify: Callable[[str], None] = print) -> EngineClient:
    """Return a client of the Dask scheduler at address `scheduler`, or else an in-process one.

    Torch is imported only here, so that a command validates its arguments first.
    """
    if scheduler:
        from explorer.engine.dask_client import DaskClient

        return DaskClient(scheduler, spec, notify)
    from explorer.engine.core import EngineCore

    return InProcessClient(EngineCore(spec))
