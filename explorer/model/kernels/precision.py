"""Scoped IEEE float32 arithmetic, whatever the calling process's torch settings are."""

import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from explorer.model.interventions.hook_dispatch import use_context_value

_PRECISION = "fp32_precision"

_is_exact: ContextVar[bool] = ContextVar("exact", default=False)


@contextmanager
def use_exact_arithmetic() -> Iterator[None]:
    """Temporarily override the caller's TF32, autocast, default and grad mode settings."""
    with ExitStack() as stack:
        stack.enter_context(_process_settings.hold_overrides())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # not always: it slows every operation
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(use_context_value(_is_exact, True))
        yield


class _ProcessSettings:
    """Reference-counted overrides of process-wide settings.

    The first thread to enter applies them, and the last to exit restores the original values.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._undo = ExitStack()

    @contextmanager
    def hold_overrides(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._apply_overrides()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _apply_overrides(self) -> None:
        logger, backends = transformers.logging.get_logger(), torch.backends
        # Setting the logger's own level would clear every logger's cache, which takes a millisecond.
        self._override_setting(lambda: logger.propagate, partial(setattr, logger, "propagate"), False)
        for handler in logger.handlers:
            self._override_setting(partial(getattr, handler, "level"), handler.setLevel, logging.ERROR)
        self._override_setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
        cudnn: Any = backends.cudnn
        onednn: Any = backends.mkldnn
        matmul_backends = (backends.cuda.matmul, onednn.matmul)
        # torch has an older switch for products, which it refuses to read if the newer disagree.
        with suppress(RuntimeError):
            if (legacy_precision := torch.get_float32_matmul_precision()) != "highest":
                for backend in matmul_backends:
                    self._undo.callback(setattr, backend, _PRECISION, backend.fp32_precision)
                self._undo.callback(torch.set_float32_matmul_precision, legacy_precision)
                torch.set_float32_matmul_precision("highest")
        # The most general first, so that a switch which only inherits is left alone.
        for backend in (backends, *matmul_backends, cudnn.conv, cudnn.rnn, onednn.conv):
            self._override_setting(partial(getattr, backend, _PRECISION), partial(setattr, backend, _PRECISION), "ieee")

    def _override_setting(self, read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
        if (previous := read()) != value:
            self._undo.callback(write, previous)
            write(value)


_process_settings = _ProcessSettings()


def use_reference_kernels(model: nn.Module) -> None:
    """Make `model` use its reference torch code under `use_exact_arithmetic`.

    transformers dispatches recurrences to flash-linear-attention and similar packages if they are
    installed. Those kernels lose precision, and their single-token variants have no backward pass.
    """
    for family in {type(module).__module__ for module in model.modules()} & sys.modules.keys():
        names = vars(sys.modules[family])
        for name, value in list(names.items()):
            if reference := _get_reference_function(value):
                names[name] = partial(_dispatch_kernel, reference, value)


def _get_reference_function(value: Any) -> Any:
    if isinstance(value, nn.Module):  # as the `kernels` package wraps a function
        value = _get_closure_variables(type(value).forward).get("func")
    closure_variables = _get_closure_variables(value)
    return closure_variables.get("is_new_implementation") and closure_variables["torch_function"]


def _get_closure_variables(function: Any) -> dict[str, Any]:
    is_closure = inspect.isfunction(function) and function.__closure__
    return dict(inspect.getclosurevars(function).nonlocals) if is_closure else {}


def _dispatch_kernel(reference: Any, installed: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (reference if _is_exact.get() else installed)(*args, **kwargs)
