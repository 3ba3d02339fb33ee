"""Access to one token's attention in a model's eager code, by intercepting the softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from explorer.errors import UserError
from explorer.model.interventions import hook_dispatch
from explorer.model.kernels.attention import AttentionFocus

_SOFTMAXES = (torch.softmax, torch.nn.functional.softmax, Tensor.softmax)


def run_with_focus(focus: AttentionFocus, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mode = _SoftmaxInterceptor(focus)
    # Disable preemption, since the mode would also intercept the preempting task's softmaxes.
    with mode, hook_dispatch.use_pause_callback(lambda: None):
        output = forward(*args, **kwargs)
    if mode.calls != 1:
        raise UserError(
            "This model computes its attention in a way that cannot be read or blocked. Choose another model."
        )
    return output


class _SoftmaxInterceptor(TorchFunctionMode):
    def __init__(self, focus: AttentionFocus) -> None:
        super().__init__()
        self._focus, self.calls = focus, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _SOFTMAXES:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        focus, (scores, *others) = self._focus, args
        if focus.blocked is not None:
            blocked = focus.mask_scores(self._get_focus_row(scores))
            scores = self._replace_focus_row(scores, blocked)
        weights = func(scores, *others, **(kwargs or {}))
        if focus.on_weights is None:
            return weights
        row = self._get_focus_row(weights).clone()
        focus.on_weights(row)
        return self._replace_focus_row(weights, row) if row.requires_grad else weights

    def _get_focus_row(self, square: Tensor) -> Tensor:
        """Return the focus query's row, rows × heads × tokens, without any sink column."""
        tokens = square.shape[-2]
        return square[..., self._focus.query, :tokens].reshape(-1, self._focus.heads, tokens)

    def _replace_focus_row(self, square: Tensor, row: Tensor) -> Tensor:
        square, tokens = square.clone(), square.shape[-2]
        square[..., self._focus.query, :tokens] = row.view(*square.shape[:-2], tokens)
        return square
