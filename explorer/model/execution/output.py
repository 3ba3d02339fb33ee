"""Logits and gaps from residuals, computed by the model's own output code.

The final norm and unembedding alone would miss the projections, prediction heads, scaling and soft
caps of some families. Those models are called as usual with their blocks skipped, and the last block
returns the given residuals.
"""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from explorer.core.runs import Metric, TokenPair, get_token_pair
from explorer.errors import UserError
from explorer.model.interventions.hook_dispatch import Handler, Handlers, use_hooks
from explorer.model.kernels.linear import apply_linear, get_weight, is_linear
from explorer.model.structure import module_adapters
from explorer.model.structure.discovery import ModelStructure

_Reduction = Callable[[Tensor, int], Tensor]  # combines the logits of the tokens of `*`

_MAX_LOGIT_ROWS = 512  # a span's positions are unembedded in chunks of about this many rows


class OutputHead:
    """`outputs` are the last block's, rows × the metric's positions × features.

    `handlers` replace modules' forward methods.
    """

    def __init__(self, structure: ModelStructure) -> None:
        self.structure = structure
        results = zip(structure.blocks, structure.dataflow.results, strict=True)
        self._skip_handlers: dict[nn.Module, Handler] = {
            block: partial(_skip_block, result) for block, result in results
        }

    def compute_logits(self, residuals: Tensor, handlers: Handlers | None = None) -> Tensor:
        """Return the logits for `residuals`, whose last axis becomes the vocabulary."""
        dataflow, rows = self.structure.dataflow, residuals.flatten(0, -2)
        if dataflow.has_plain_head and dataflow.final_norm:
            with use_hooks(handlers or {}):
                logits = self.structure.unembedding(dataflow.final_norm(rows[:, None]))
            return logits[:, 0].unflatten(0, residuals.shape[:-1])
        last = module_adapters.replace_first_tensor(dataflow.results[-1], dataflow.stream.to_native(rows[:, None]))
        tokens = torch.zeros(len(rows), 1, dtype=torch.long, device=self.structure.device)
        with use_hooks({**self._skip_handlers, self.structure.blocks[-1]: lambda *_, **__: last, **(handlers or {})}):
            logits = self.structure.model(input_ids=tokens, use_cache=False).logits
        return logits[:, 0].unflatten(0, residuals.shape[:-1])

    def compute_gaps(self, outputs: Tensor, metric: Metric, handlers: Handlers | None = None) -> Tensor:
        """Return each row's gap."""
        gaps = self.compute_token_gaps(outputs, metric, handlers)
        return _orient_gaps(gaps[:, 0] if gaps.shape[1] == 1 else _join_log_odds(gaps), metric)

    def compute_margins(self, outputs: Tensor, metric: Metric) -> Tensor:
        """Return the gaps, with `*` as the top other token. A span has its tokens' minimum."""
        return _orient_gaps(self.compute_token_gaps(outputs, metric, None, torch.amax).amin(1), metric)

    def compute_token_gaps(
        self, outputs: Tensor, metric: Metric, handlers: Handlers | None = None, reduce: _Reduction = torch.logsumexp
    ) -> Tensor:
        """Return each position's gap, rows × positions, with any `*` as the second option."""
        first, second = get_token_pair(metric)
        # The softmax's denominator cancels, so two rows of the unembedding suffice.
        if first is not None and second is not None and self._has_elementwise_logits:
            restricted = {**(handlers or {}), **self._restrict_unembedding([first, second])}
            scores = self.compute_logits(outputs, restricted)
        else:
            ordered = metric[::-1] if first is None else metric
            chunks = outputs.split(max(1, _MAX_LOGIT_ROWS // len(outputs)), dim=1)
            logits = chain.from_iterable(self.compute_logits(x, handlers).unbind(1) for x in chunks)
            scores = torch.stack(
                [compute_option_scores(x, get_token_pair(ordered, index), reduce) for index, x in enumerate(logits)],
                dim=1,
            )
        return require_finite(scores[..., 0] - scores[..., 1])

    def compute_unembedding_input(self, residuals: Tensor, handlers: Handlers) -> Tensor:
        """Return the input of the unembedding, rows × 1 × features."""
        inputs = []

        def record_input(_: Any, x: Tensor) -> Tensor:
            inputs.append(x)
            return x.new_zeros(*x.shape[:-1], len(get_weight(self.structure.unembedding)))

        self.compute_logits(residuals, {**handlers, self.structure.unembedding: record_input})
        return inputs[0]

    @cached_property
    def _has_elementwise_logits(self) -> bool:
        """Whether the code after the unembedding applies one function to each logit separately."""
        if not is_linear(self.structure.unembedding):
            return False
        dataflow, tokens = self.structure.dataflow, self.structure.sample_ids[:2]
        try:
            actual = self.compute_logits(dataflow.residuals[-1:], self._restrict_unembedding(tokens))[0]
            return torch.allclose(actual, dataflow.logits[-1, tokens], rtol=1e-4, atol=1e-4)
        except (RuntimeError, IndexError):
            return False

    def _restrict_unembedding(self, tokens: list[int]) -> Handlers:
        module: Any = self.structure.unembedding
        bias = None if module.bias is None else module.bias[tokens]
        return {module: lambda _, normed: apply_linear(get_weight(module)[tokens].float(), bias, normed)}


def _skip_block(template: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
    return module_adapters.replace_first_tensor(template, module_adapters.get_first_tensor(args, kwargs))


def _orient_gaps(gaps: Tensor, metric: Metric) -> Tensor:
    return -gaps if metric[0] is None else gaps


def _join_log_odds(log_odds: Tensor) -> Tensor:
    """Return log P − log(1 − P) for each row's span, from its tokens' `log_odds`.

    1 − P is summed over the first token at which the model deviates, so it does not cancel when P
    is near 1.
    """
    prefix_logprobs = pad(logsigmoid(log_odds).cumsum(1), (1, 0))
    return prefix_logprobs[:, -1] - (prefix_logprobs[:, :-1] + logsigmoid(-log_odds)).logsumexp(1)


def compute_option_scores(logits: Tensor, pair: TokenPair, reduce: _Reduction = torch.logsumexp) -> Tensor:
    """Return rows × 2 option scores in logits."""
    first, second = pair
    if first is None:
        return compute_option_scores(logits, (second, first), reduce).flip(1)
    if second is not None:
        return logits[:, [first, second]]
    others = reduce(torch.cat([logits[:, :first], logits[:, first + 1 :]], dim=1), 1)
    return torch.stack([logits[:, first], others], dim=1)


def require_finite(values: Tensor) -> Tensor:
    if not torch.isfinite(values).all():
        raise UserError("The model's output is not finite. If a unit is scaled, use a smaller factor.")
    return values
