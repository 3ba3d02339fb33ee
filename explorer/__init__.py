"""Decision Explorer: see why a language model decided what it did.

Nothing slow is imported until `load` is used.
"""

from typing import TYPE_CHECKING, Any

from explorer.errors import UserError

if TYPE_CHECKING:
    from explorer.api.model import load

__all__ = ["UserError", "load"]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    if name != "load":
        raise AttributeError(f"module 'explorer' has no attribute {name!r}")
    from explorer.api.model import load

    return load


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
