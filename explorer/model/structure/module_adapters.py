"""Normalization of every hook point to its own module and batch × tokens × features.

Most families need no change. If a tensor is flattened, sequence-first, split into streams or later
modified in place, or if a hook point has two modules or shares one, the tensor is routed through a
*port*: an identity module that can be hooked like any other.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from explorer.model.interventions.hook_dispatch import use_context_value

Transform = Callable[[Tensor], Tensor]


@dataclass
class _BlockState:
    """The state that a block's ports share during its forward call."""

    tokens: int
    addend: Tensor | float = 0.0


_block_state: ContextVar[_BlockState] = ContextVar("block_state")


@dataclass(frozen=True)
class Axes:
    """A tensor's batch and token axes, which are equal if they are flattened into one."""

    batch: int
    token: int
    features: tuple[int, ...]

    @classmethod
    def from_tensor(cls, tensor: Tensor, tokens: int) -> "Axes | None":
        """Infer the axes of a one-row `tensor` with `tokens` tokens, or return None."""
        shape = tuple(tensor.shape)
        if tokens not in shape[:-1]:
            return None
        token = shape.index(tokens)
        adjacent = [axis for axis in (token - 1, token + 1) if 0 <= axis < len(shape) - 1 and shape[axis] == 1]
        batch = adjacent[0] if adjacent else token
        return cls(batch, token, tuple(n for axis, n in enumerate(shape) if axis not in (batch, token)))

    @property
    def is_canonical(self) -> bool:
        return (self.batch, self.token, len(self.features)) == (0, 1, 1)

    def to_canonical(self, native: Tensor) -> Tensor:
        if self.batch == self.token:
            return native.movedim(self.token, 0).unflatten(0, (-1, _block_state.get().tokens)).flatten(2)
        return native.movedim((self.batch, self.token), (0, 1)).flatten(2)

    def to_native(self, canonical: Tensor) -> Tensor:
        canonical = canonical.unflatten(2, self.features)
        if self.batch == self.token:
            return canonical.flatten(0, 1).movedim(0, self.token)
        return canonical.movedim((0, 1), (self.batch, self.token))


def add_input_port(module: nn.Module, axes: Axes) -> nn.Module:
    port = nn.Identity()
    _wrap_forward(module, partial(transform_input, partial(_pass_through_port, port, axes)))
    return port


def add_output_port(module: nn.Module, axes: Axes) -> nn.Module:
    port = nn.Identity()
    _wrap_forward(module, partial(transform_output, partial(_pass_through_port, port, axes)))
    return port


def add_sum_port(first: nn.Module, second: nn.Module, axes: Axes) -> nn.Module:
    """Return a port for the sum of the outputs of `first` and `second`, which the model adds.

    The output of `first` becomes zero, and that of `second` becomes the sum.
    """

    def store_addend(addend: Tensor) -> Tensor:
        _block_state.get().addend = addend
        return addend.new_zeros(addend.shape)

    _wrap_forward(first, partial(transform_output, store_addend))
    _wrap_forward(second, partial(transform_output, lambda addend: _block_state.get().addend + addend))
    return add_output_port(second, axes)


def prepare_block(block: nn.Module, axes: Axes) -> None:
    """Give `block` the per-call state that its ports need. `axes` describes its input."""

    def run_with_state(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = _BlockState(get_first_tensor(args, kwargs).shape[axes.token])
        with use_context_value(_block_state, state):
            return forward(*args, **kwargs)

    _wrap_forward(block, run_with_state)


def get_first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return next(argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor))


def transform_input(change: Transform, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with `change` applied to its first positional or keyword tensor."""
    old = get_first_tensor(args, kwargs)
    new = change(old)
    return forward(
        *[new if value is old else value for value in args],
        **{name: new if value is old else value for name, value in kwargs.items()},
    )


def replace_first_tensor(result: Any, first: Tensor) -> Any:
    """Return a module's `result` with its main tensor replaced by `first`."""
    return first if isinstance(result, Tensor) else type(result)([first, *result[1:]])


def transform_output(change: Transform, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs)
    return replace_first_tensor(result, change(result if isinstance(result, Tensor) else result[0]))


def _pass_through_port(port: nn.Module, axes: Axes, native: Tensor) -> Tensor:
    # Return a copy, since the model may modify it in place while a handler holds the original.
    return axes.to_native(port(axes.to_canonical(native))).contiguous().clone()


def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    module.__dict__["forward"] = partial(wrapper, module.forward)
