"""The self-check, which selects the fastest exact executor or rejects the model.

Full forward passes must reproduce the logits of the traced pass, and give a gradient. Incremental
execution must then match them in logits, attention and gradient, under edits and in batches.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from explorer.core.units import Unit
from explorer.errors import UserError
from explorer.model import memory
from explorer.model.execution.executor import Executor
from explorer.model.execution.full_forward import FullForwardExecutor
from explorer.model.execution.incremental_executor import IncrementalExecutor
from explorer.model.execution.output import OutputHead
from explorer.model.execution.runner import Runner
from explorer.model.interventions.edits import Edit, Edits, Plan
from explorer.model.kernels.key_centering import calibrate_key_offsets
from explorer.model.prepared.executor import PreparedExecutor
from explorer.model.structure.discovery import ModelStructure

# Fastest first. A model that fails them all runs on `FullForwardExecutor`.
_CANDIDATES = (PreparedExecutor, partial(PreparedExecutor, can_broadcast=False))

_TOLERANCE = 2e-3  # relative to the range of the expected values
_LAST_POSITION = 5  # one token short of the traced pass, to detect a non-causal model

_log = logging.getLogger(__name__)


class _CheckOutputs(NamedTuple):
    """The outputs for two rows. `attention` and `gradient` are for the first, edited row."""

    logits: Tensor
    attention: list[Tensor]
    gradient: Tensor


def select_executor(structure: ModelStructure) -> Executor:
    """Return the first executor that passes the self-check. The model must use eager attention."""
    check = _SelfCheck(OutputHead(structure))
    expected = check.check_full_forward()
    for create_executor in _CANDIDATES:
        try:
            check.check_incremental(executor := create_executor(check.output), expected)
            executor.loader.enable_step()
            executor.clear_caches()
            return executor
        except Exception as error:  # these depend on transformers' internals, which vary by family
            memory.reraise_out_of_memory(error)
            _log.info("Incremental execution failed the self-check", exc_info=True)
    return FullForwardExecutor(check.output)


class _SelfCheck:
    def __init__(self, output: OutputHead) -> None:
        self.output, self.structure = output, output.structure
        self.ids = tuple(self.structure.sample_ids[: _LAST_POSITION + 1])
        self.traced_logits = self.structure.dataflow.logits
        layers = _select_test_layers(self.structure)
        self.units = [Unit(*site) for site in self.structure.points if site[0] in layers]
        self.edits = tuple(Edit(unit, _LAST_POSITION, _LAST_POSITION + 1, 0.5) for unit in self.units)

    def check_full_forward(self) -> _CheckOutputs:
        if not self.traced_logits.isfinite().all():
            raise _make_check_error("its output is not finite")
        try:
            actual = self._compute_outputs(FullForwardExecutor(self.output).get_runner(Plan(self.ids)))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            memory.reraise_out_of_memory(error)
            reason = str(error).strip().partition("\n")[0]
            raise _make_check_error(f"an edited pass or its gradient cannot be run ({reason})") from error
        if not _is_close(actual.logits[1], self.traced_logits[_LAST_POSITION]):
            tokens = torch.tensor([self.ids], device=self.structure.device)
            logits = self.structure.model(input_ids=tokens, use_cache=False).logits[0, -1]
            if _is_close(logits, self.traced_logits[_LAST_POSITION]):
                raise _make_check_error("its last block's output does not give its logits")
            raise _make_check_error("it is not causal, since a later token changes what it predicts")
        if not actual.gradient.isfinite().all():
            raise _make_check_error("its gradient is not finite")
        return actual

    def check_incremental(self, executor: IncrementalExecutor, expected: _CheckOutputs) -> None:
        """Check each incremental mode once: multi-token, deferred rows, one token, stacked."""
        plan, prefill = Plan(self.ids), executor.prefill
        with calibrate_key_offsets():
            prefill.compute_prefix(plan, _LAST_POSITION if prefill.is_croppable else _LAST_POSITION - 1)
        prefix = prefill.compute_prefix(plan, _LAST_POSITION - 1)
        # The runner's copy of the cache inherits the spy.
        with patch.object(prefix.cache, "get_seq_length", wraps=prefix.cache.get_seq_length) as spy:
            multi_token = executor.create_suffix_runner([prefix], [self.ids[_LAST_POSITION - 1 :]])
        spy.reset_mock()
        multi_token.get_activations(())
        # A block that reads the cache's length would count padding as positions.
        executor.can_stack_prompts &= not spy.called
        identity_edits: list[Edits] = [
            (Edit(unit, _LAST_POSITION - 1, _LAST_POSITION + 1, 1.0),) for unit in self.units
        ]
        rows = [multi_token.compute_outputs((), [(), edits])[1:] for edits in identity_edits]
        logits = self.output.compute_logits(
            torch.cat([multi_token.compute_outputs((), [(), self.edits])[1:], *rows])[:, 0]
        )
        _require_close(logits.unbind(), [expected.logits[0], *[self.traced_logits[_LAST_POSITION]] * len(rows)])

        ends = (_LAST_POSITION, _LAST_POSITION - 2) if executor.can_stack_prompts else (_LAST_POSITION,)
        prefixes = [prefill.compute_prefix(plan, end) for end in ends]
        actual = self._compute_outputs(
            executor.create_suffix_runner(prefixes, [self.ids[end : end + 1] for end in ends])
        )
        _require_close(
            [*actual.logits, *actual.attention, actual.gradient],
            [expected.logits[0], self.traced_logits[ends[-1]], *expected.attention, expected.gradient],
        )

    def _compute_outputs(self, runner: Runner) -> _CheckOutputs:
        activations = runner.run_with_grad([self.edits, ()])
        with torch.enable_grad():
            logits = self.output.compute_logits(activations.outputs[:, 0].detach())
            gap = self.output.compute_gaps(activations.outputs[:1], (self.ids[0], self.ids[1]))
            sources = [activations.all_rows[unit.site][0] for unit in self.units]
            gradients = torch.autograd.grad(gap.sum(), sources, materialize_grads=True)
        # Families differ on whether a sink takes its share in the softmax or after it.
        weights = [(x[0] / x[0].sum(1, keepdim=True)).detach() for x in activations.weights.values()]
        return _CheckOutputs(logits, weights, torch.cat([gradient[0, 0].cpu() for gradient in gradients]))


def _select_test_layers(structure: ModelStructure) -> set[int]:
    """Return one layer index for each distinct block structure.

    Late layers are the cheapest. The last layer is avoided if possible, so that a later block shows
    the edit's effect.
    """
    kinds = {}
    last = len(structure.blocks) - 1
    for layer in (last, *range(last)):
        kinds[tuple(map(type, structure.blocks[layer].modules()))] = layer
    return set(kinds.values())


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    spread = expected.max() - expected.min().clamp(max=0)
    return bool((actual - expected).abs().max() <= _TOLERANCE * spread)


def _require_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    matches = [_is_close(*pair) for pair in zip(actual, expected, strict=True)]
    if not all(matches):
        raise ValueError(f"Outputs differ from the full forward pass. Matches: {matches}")


def _make_check_error(reason: str) -> UserError:
    return UserError(f"This model failed the self-check: {reason}. Choose another model.")
