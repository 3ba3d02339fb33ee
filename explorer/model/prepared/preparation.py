"""Preparation of a model's step: tracing, the choice of an interpreter, and the check against the model itself."""

import logging
from typing import Any

from explorer.model import memory
from explorer.model.execution.prefill import PrefillRunner
from explorer.model.interventions import hook_dispatch
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import Plan
from explorer.model.prepared.cpu import CpuInterpreter
from explorer.model.prepared.program import trace_blocks
from explorer.model.prepared.step import PreparedStep
from explorer.model.prepared.tracer import UnsupportedBlockError

_CHECKED_TOKENS = range(4, 6)  # of the sample ids
_TOLERANCE = 1e-4  # relative to the norm of the last block's output

_log = logging.getLogger(__name__)


class StepLoader:
    def __init__(self, prefill: PrefillRunner) -> None:
        self._prefill, self._is_pending = prefill, False
        self._step: PreparedStep | None = None

    def enable_step(self) -> None:
        """Prepare the step now, or as soon as its interpreter is compiled."""
        self._is_pending = True
        self.get_step()

    def get_step(self) -> PreparedStep | None:
        """Return the step, or None if the model has none, or its interpreter is still being compiled."""
        if self._is_pending:
            try:
                if (interpreter_type := get_interpreter_type(self._prefill.structure.device)).is_ready():
                    self._is_pending = False
                    with hook_dispatch.use_pause_callback(lambda: None):
                        self._step = prepare_step(self._prefill, interpreter_type)
            except Exception as error:  # a family's block can fail in any way with a stub for its cache
                memory.reraise_out_of_memory(error)
                self._is_pending = False
                _log.info("The model runs without a prepared step", exc_info=True)
        return self._step


def get_interpreter_type(device: Any) -> Any:
    if device.type == "cuda":
        from explorer.model.prepared.gpu import GpuInterpreter  # Triton is slow to import, and optional

        return GpuInterpreter
    if device.type != "cpu":
        raise UnsupportedBlockError(f"no interpreter runs on {device}")
    return CpuInterpreter


def prepare_step(prefill: PrefillRunner, interpreter_type: Any) -> PreparedStep:
    """Return a step that reproduces the traced forward pass, or raise `UnsupportedBlockError`.

    The check runs two tokens after a prefix that the model's own blocks computed.
    """
    structure, programs, tokens = prefill.structure, trace_blocks(prefill), _CHECKED_TOKENS
    step, ids = PreparedStep(programs, interpreter_type(programs)), tuple(structure.sample_ids[: tokens.stop])
    cache = prefill.compute_prefix(Plan(ids), tokens.start).cache
    embedded, calls = prefill.record_block_calls([ids[tokens.start :]], cache, tokens.stop)
    contexts = step.bind_arguments(step.bind_prefix(cache, tokens.start), calls, len(tokens))
    actual = step.get_residuals(step.run_blocks(contexts, Batch(structure, tokens, ()), embedded, 0))[-1]
    expected = structure.dataflow.residuals[tokens.start : tokens.stop]
    if not (error := float((actual - expected).norm() / expected.norm())) <= _TOLERANCE:
        raise UnsupportedBlockError(f"its relative error is {error:.1e}, and the limit is {_TOLERANCE:.0e}")
    return step
