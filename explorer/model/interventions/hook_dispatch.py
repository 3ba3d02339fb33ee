"""Context-local hook dispatch.

A patched module looks up its handler in a context variable. So no hook outlives its run, and an
urgent run can preempt a long one without either seeing the other's hooks.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import nn

# Called in place of a module's forward, with that forward as its first argument.
Handler = Callable[..., Any]
Handlers = Mapping[nn.Module, Handler]

_handlers: ContextVar[Handlers | None] = ContextVar("handlers", default=None)

# Called before every matrix product: the worker may run a higher-priority task there.
pause: ContextVar[Callable[[], None]] = ContextVar("pause", default=lambda: None)


@contextmanager
def use_context_value[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    context_token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(context_token)


def use_hooks(handlers: Handlers) -> AbstractContextManager[None]:
    """Make `handlers` the only active hooks for the duration of the context."""
    for module in handlers:
        if "_has_dispatcher" not in module.__dict__:
            _install_dispatcher(module)
    return use_context_value(_handlers, handlers)


@contextmanager
def use_pause_callback(callback: Callable[[], None]) -> Iterator[None]:
    # torch would run a GPU's backward pass on its own thread, which has no context variables.
    with use_context_value(pause, callback), torch.autograd.set_multithreading_enabled(False):
        yield


def _install_dispatcher(module: nn.Module) -> None:
    forward = module.forward

    @wraps(forward)
    def dispatch_forward(*args: Any, **kwargs: Any) -> Any:
        handlers = _handlers.get()
        handler = handlers.get(module) if handlers else None
        return forward(*args, **kwargs) if handler is None else handler(forward, *args, **kwargs)

    module.__dict__.update(forward=dispatch_forward, _has_dispatcher=True)
