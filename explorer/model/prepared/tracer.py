"""Translation of the ATen operators that a block calls into instructions.

A view needs no instruction, since an operand is a tensor's storage, offset and strides. An operator on constants
alone is evaluated once. Any other operator that is not listed here raises `UnsupportedBlockError`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from explorer.model.prepared import instructions as isa
from explorer.model.prepared.instructions import Instruction, Operand

_aten = torch.ops.aten
_AXIS_COUNT = 3
_ALIGNMENT = 16  # elements


class UnsupportedBlockError(Exception):
    """The block does something that the instruction set cannot express."""


def iter_leaves(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, tuple | list) else (value,)


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.instructions: list[Instruction] = []
        self.constants: list[Tensor] = []
        self.scratch_size = 0
        self._constant_size = 0
        self._scalars: dict[float, Operand] = {}
        self._bindings: dict[int, tuple[int | Callable[[], int], int, Tensor]] = {}  # by the storage's address

    def bind_tensor(self, tensor: Tensor, space: int | Callable[[], int], offset: int = 0) -> Tensor:
        """Locate the storage of `tensor` at `offset` in `space`. A callable gives the space when it is read."""
        self._bindings[_get_storage_address(tensor)] = space, offset, tensor
        return tensor

    def bind_scratch(self, tensor: Tensor) -> Tensor:
        offset = self.scratch_size
        self.scratch_size += math.ceil(tensor.untyped_storage().nbytes() / 4 / _ALIGNMENT) * _ALIGNMENT
        return self.bind_tensor(tensor, isa.SCRATCH, offset)

    def emit_map(
        self,
        output: Tensor,
        source: Tensor,
        factor: Tensor | float = 1.0,
        addend: Tensor | float = 0.0,
        function: int = isa.IDENTITY,
    ) -> Tensor:
        self._emit_elementwise(isa.MAP, function, output.shape, (output, source, factor, addend))
        return output

    def emit_vector_instruction(
        self, opcode: int, shape: tuple[int, ...], output: Tensor, source: Tensor, addend: Tensor | None, index: int
    ) -> Tensor:
        """Emit LINEAR or ATTEND, whose operands are contiguous. `index` is the instruction's `weight_index`."""
        values = self.bind_scratch(output), source.contiguous(), 1.0, 0.0 if addend is None else addend
        operands = (
            self._locate_operand(x.flatten(), (x.numel(),)) if isinstance(x, Tensor) else self._locate_operand(x, ())
            for x in values
        )
        self.instructions.append(Instruction(opcode, isa.IDENTITY, shape, tuple(operands), index))
        return output

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket
        if not any(isinstance(x, Tensor) and self._is_bound(x) for x in iter_leaves(args, kwargs)):
            return operator(*args, **kwargs)
        if name in _DECOMPOSITIONS:
            with self:
                return _DECOMPOSITIONS[name](*args, **kwargs)
        result = operator(*args, **kwargs)
        if operator.is_view or name in (_aten._unsafe_view, _aten.unsafe_split):
            return result
        if not isinstance(result, Tensor) or self._is_bound(result) or operator._schema.is_mutable:
            raise UnsupportedBlockError(f"{operator} has no instruction")
        self.bind_scratch(result)
        self._emit_operator(name, result, args, kwargs)
        return result

    def _emit_operator(self, name: Any, output: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        source, *others = args
        match name, others:
            case _aten.clone | _aten._to_copy, _:
                self.emit_map(output, source)
            case _, [] if name in _FUNCTIONS:
                self.emit_map(output, source, function=_FUNCTIONS[name])
            case _aten.silu, []:
                self.emit_map(output, source, source, function=isa.SIGMOID)
            case _aten.mul, [factor]:
                self.emit_map(output, source, factor)
            case _aten.add | _aten.sub, [other] if not kwargs:
                self._emit_elementwise(
                    isa.MAP, isa.IDENTITY, output.shape, (output, other, 1.0 if name is _aten.add else -1.0, source)
                )
            case _aten.mean, [[axis], True] if axis % source.ndim == source.ndim - 1 and source.shape[-1] > 1:
                self._emit_elementwise(isa.MEAN, isa.IDENTITY, source.shape, (output, source, 1.0, 0.0))
            case _aten.cat, _:
                axis, parts = (*others, 0)[0], [part for part in source if part.numel()]
                for target, part in zip(output.split([part.shape[axis] for part in parts], axis), parts, strict=True):
                    self.emit_map(target, part)
            case _:
                raise UnsupportedBlockError(f"{name} has no instruction")

    def _emit_elementwise(
        self, opcode: int, function: int, shape: Sequence[int], values: Sequence[Tensor | float]
    ) -> None:
        sizes = _pad_axes([size for size in shape if size > 1], 1)
        self.instructions.append(
            Instruction(opcode, function, sizes, tuple(self._locate_operand(x, shape) for x in values))
        )

    def _locate_operand(self, value: Tensor | float, shape: Sequence[int]) -> Operand:
        """Return the operand for `value`, broadcast to `shape`, without the axes of size 1."""
        if not isinstance(value, Tensor):
            if value not in self._scalars:
                self._scalars[value] = self._locate_operand(torch.tensor(float(value)), ())
            return self._scalars[value]
        if value.dtype != torch.float32:
            raise UnsupportedBlockError(f"an operand's dtype is {value.dtype}, and not float32")
        if self._is_bound(value):
            space, offset, _ = self._bindings[_get_storage_address(value)]
            space, offset = space() if callable(space) else space, offset + int(value.storage_offset())
        else:
            space, offset, value = isa.CONSTANTS, self._constant_size, value.detach().contiguous()
            self.constants.append(value.flatten())
            self._constant_size += value.numel()
        strides = [0] * (len(shape) - value.ndim)
        strides += [stride * (size > 1) for size, stride in zip(value.shape, value.stride(), strict=True)]
        return Operand(space, offset, _pad_axes([x for x, size in zip(strides, shape, strict=True) if size > 1], 0))

    def _is_bound(self, tensor: Tensor) -> bool:
        return _get_storage_address(tensor) in self._bindings


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _pad_axes(values: list[int], padding: int) -> tuple[int, ...]:
    if len(values) > _AXIS_COUNT:
        raise UnsupportedBlockError(f"an operand has {len(values)} axes, and the limit is {_AXIS_COUNT}")
    return (padding,) * (_AXIS_COUNT - len(values)) + tuple(values)


def _decompose_power(x: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (2, 3, -0.5):
        raise UnsupportedBlockError(f"the exponent {exponent} has no instruction")
    return x * x if exponent == 2 else x * x * x if exponent == 3 else x.rsqrt()


def _decompose_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return (2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).sigmoid() * x
    return 0.5 * x * ((x * math.sqrt(0.5)).erf() + 1)


def _decompose_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    if len(shape) != 1:
        raise UnsupportedBlockError(f"a layer norm spans {len(shape)} axes")
    centered = x - (mean := x.mean(-1, keepdim=True))
    normed = centered * (scale := ((centered * centered).mean(-1, keepdim=True) + epsilon).rsqrt())
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias, mean, scale


_FUNCTIONS = {
    _aten.reciprocal: isa.RECIPROCAL,
    _aten.rsqrt: isa.RSQRT,
    _aten.sigmoid: isa.SIGMOID,
    _aten.tanh: isa.TANH,
    _aten.erf: isa.ERF,
    _aten.relu: isa.RELU,
}
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _aten.neg: lambda x: x * -1.0,
    _aten.pow: _decompose_power,
    _aten.gelu: _decompose_gelu,
    _aten.native_layer_norm: _decompose_layer_norm,
}
