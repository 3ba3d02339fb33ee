"""Module patches that route a model's weights through this package's float32 kernels.

The model's own code still controls the forward pass.
"""

from collections import UserDict
from functools import partial
from typing import Any, cast

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional

from explorer.model.kernels.linear import apply_linear, get_weight, is_large, is_linear, store_column_major
from explorer.model.kernels.precision import use_reference_kernels

_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)


def patch_modules(model: Any) -> None:
    """Freeze the model, and make all its arithmetic float32."""
    model.requires_grad_(False).eval()
    use_reference_kernels(model)
    if any(weight.ndim == 3 and weight.dtype != torch.float32 for weight in model.parameters()):
        model.set_experts_implementation("eager")  # which takes only the chosen experts' weights
    for module in list(model.modules()):
        if (device := getattr(vars(module).get("_hf_hook"), "execution_device", None)) is not None:
            module.__dict__["forward"] = partial(_forward_with_shared_keys, device, module.forward)
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype == torch.float32:
                continue
            if is_large(parameter) or (is_linear(module) and name == "weight"):
                module.__dict__[name] = _HalfPrecisionWeight(parameter)
            else:
                parameter.data = parameter.data.float()
        if is_linear(module):
            if isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
                store_column_major(get_weight(module))
            module.__dict__["forward"] = partial(apply_linear, get_weight(module).detach(), cast(Tensor, module.bias))


def _forward_with_shared_keys(device: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Move the keys that Gemma 4's layers share to `device`, then call `forward`.

    accelerate would move only the tensors, and lose the prefix attribute that incremental execution
    attaches to them.
    """
    for shared in (*args, *kwargs.values()):
        if isinstance(shared, UserDict):
            shared.update({name: _move_tensors(tensors, device) for name, tensors in shared.items()})
    return forward(*args, **kwargs)


def _move_tensors(tensors: tuple[Tensor, ...], device: Any) -> tuple[Tensor, ...]:
    moved = tuple(tensor.to(device) for tensor in tensors)
    for old, new in zip(tensors, moved, strict=True):
        vars(new).update(send_to_device(vars(old), device))
    return moved


class _HalfPrecisionWeight:
    """A float32 proxy for a 16-bit weight, such as embeddings or experts.

    Indexing and multiplication upcast only the elements used, and save nothing for the backward
    pass. Any other operation gets a float32 copy.
    """

    dtype = torch.float32

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("T", "mT"):
            return _HalfPrecisionWeight(getattr(self._weight, name))
        if name in ("t", "transpose"):
            return lambda *axes: _HalfPrecisionWeight(getattr(self._weight, name)(*axes))
        is_metadata = name in ("shape", "size", "ndim", "dim", "device", "requires_grad")
        return getattr(self._weight if is_metadata else self._weight.float(), name)

    def __len__(self) -> int:
        return len(self._weight)

    def __getitem__(self, index: Any) -> Any:
        selected = self._weight[index]
        is_expert = (self._weight.ndim, selected.ndim) == (3, 2)
        return _HalfPrecisionWeight(selected) if is_expert else selected.float()

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[1], cls):
            x, weight = args[0], args[1]._weight
            if function is functional.embedding:
                return function(x, weight, *args[2:], **kwargs).float()
            if function is functional.linear:
                return apply_linear(weight, args[2] if len(args) > 2 else kwargs.get("bias"), x)
            if function in _PRODUCTS and weight.ndim == 2:
                return apply_linear(weight.t(), None, x)
            if function in _PRODUCTS and (x.ndim, len(x)) == (3, len(weight)):
                pairs = zip(weight, x, strict=True)
                return torch.stack([apply_linear(expert.t(), None, rows) for expert, rows in pairs])
        upcast = (arg._weight.float() if isinstance(arg, cls) else arg for arg in args)
        return function(*upcast, **kwargs)
