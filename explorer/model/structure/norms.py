"""Normalization layers with a frozen scale, which makes them linear.

A norm's parameters are inferred from test inputs, so this works for any model family.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from explorer.model.structure.forward_trace import ModuleCall

_LARGE, _SMALL = 1e4, 1e-3

_norm_cache: WeakKeyDictionary[nn.Module, "Norm"] = WeakKeyDictionary()


def is_norm(call: ModuleCall) -> bool:
    """Return whether the module of `call` is named as a norm and computed a `Norm`."""
    named = "norm" in type(call.module).__name__.lower()
    if not (named and call.by_position and call.inputs and call.outputs):
        return False
    x, y = call.inputs[0].value, call.outputs[0].value
    try:
        norm = Norm.from_module(call.module, x)
        expected = norm.gain * norm.center_input(x) * norm.compute_scale(x) + norm.bias
        return bool((expected - y).norm() <= 1e-3 * y.norm())
    except (RuntimeError, ValueError, IndexError):  # it takes more than rows of vectors
        return False


@dataclass(frozen=True)
class Norm:
    """`gain × center_input(x) / sqrt(variance + epsilon) + bias`."""

    gain: Tensor
    bias: Tensor
    is_centered: bool
    epsilon: float

    @classmethod
    def from_module(cls, module: nn.Module, like: Tensor) -> "Norm":
        if module not in _norm_cache:
            ones = like.new_ones(like.shape[-1])
            signs = ones.clone()
            signs[::2] = -1  # mean 0 and variance 1
            test_inputs = torch.stack([ones * 0, ones, signs * _LARGE, signs * _SMALL])
            bias, constant, large, small = type(module).forward(module, test_inputs)
            gain = (large - bias) * signs
            is_centered = bool((constant - bias).norm() < 0.01 * gain.norm())
            shrink = float((small - bias).norm() / gain.norm())
            _norm_cache[module] = cls(gain, bias, is_centered, max(0, _SMALL**2 * (shrink**-2 - 1)))
        return _norm_cache[module]

    def center_input(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.is_centered else x

    def compute_scale(self, x: Tensor) -> Tensor:
        return (self.center_input(x).square().mean(-1, keepdim=True) + self.epsilon).rsqrt()

    def pull_back_direction(self, direction: Tensor) -> Tensor:
        """Return the input direction that the output `direction` maps to, before scaling."""
        return self.center_input(direction * self.gain)


def apply_frozen_norm(module: nn.Module, forward: Any, x: Tensor) -> Tensor:
    """Return `forward(x)`, differentiated as if the norm's scale were a constant."""
    return _FrozenNorm.apply(x, module, forward)


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, module: nn.Module, forward: Any) -> Tensor:
        context.x, context.module = x.detach(), module
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        norm = Norm.from_module(context.module, context.x)
        return norm.pull_back_direction(gradient) * norm.compute_scale(context.x), None, None
