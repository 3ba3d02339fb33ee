"""Addresses and pointers for the CPU interpreter's compiled code."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable

from explorer.model.prepared import instructions as isa

# The compiled code allocates nothing, and numba's reference counts are atomic operations.
jit = register_jitable(error_model="numpy", fastmath={"contract", "reassoc"}, _nrt=False)


def _make_pointer_cast(element_type: Any) -> Any:
    def resolve_signature(_: Any, address: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element_type)(types.int64), generate_code

    return intrinsic(resolve_signature)


as_floats, as_bytes = _make_pointer_cast(types.float32), _make_pointer_cast(types.uint8)


@jit
def get_address(context: np.ndarray, space: int, token: int, offset: int) -> int:
    return context[isa.ADDRESSES, space] + 4 * (token * context[isa.TOKEN_STRIDES, space] + offset)


@jit
def get_operand(context: np.ndarray, instruction: np.ndarray, operand: int, token: int) -> int:
    """Return the address of the operand's first element."""
    return get_address(context, instruction[operand, 0], token, instruction[operand, 1])
