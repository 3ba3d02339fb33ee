"""The executor that runs one row of a few tokens with the prepared step, and all else with the model's blocks."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from explorer.core.runs import TokenIds
from explorer.model.execution.activation_cache import ActivationCache, RecentActivations
from explorer.model.execution.incremental import IncrementalRunner
from explorer.model.execution.incremental_executor import IncrementalExecutor
from explorer.model.execution.output import OutputHead
from explorer.model.execution.prefix_cache import Prefix
from explorer.model.execution.runner import Runner
from explorer.model.interventions.edits import INPUT_SITE, Edits, Plan
from explorer.model.prepared.prefill import PreparedPrefill
from explorer.model.prepared.preparation import StepLoader
from explorer.model.prepared.step import Contexts


class PreparedExecutor(IncrementalExecutor):
    prefill: PreparedPrefill

    def __init__(self, output: OutputHead, can_broadcast: bool = True) -> None:
        super().__init__(output, can_broadcast, PreparedPrefill(output.structure))
        self.loader = StepLoader(self.prefill)

    def create_suffix_runner(
        self,
        prefixes: Sequence[Prefix],
        suffixes: Sequence[TokenIds],
        output_count: int = 1,
        recent: RecentActivations | None = None,
    ) -> Runner:
        runner = _PreparedRunner(self.prefill, prefixes, suffixes, output_count, recent, self._can_broadcast)
        runner.loader = self.loader if len(suffixes) == 1 else None
        return runner

    def compute_residuals(self, plan: Plan, first: int, retain: bool = True) -> Iterator[Tensor]:
        step = self.loader.get_step() if retain else None
        if step and (residuals := self.prefill.append_tokens(step, plan, first)) is not None:
            yield residuals
        else:
            yield from super().compute_residuals(plan, first, retain)


class _PreparedRunner(IncrementalRunner):
    loader: StepLoader | None
    _contexts: Contexts | None = None

    def _compute_activations(self, edits: Edits) -> ActivationCache:
        step, batch = self.loader and self.loader.get_step(), self.create_batch(edits)
        if not (step and step.can_run(batch)):
            return super()._compute_activations(edits)
        if self._contexts is None:
            contexts = step.bind_prefix(self._cache, self.tokens.start)
            self._contexts = step.bind_arguments(contexts, self._calls, len(self.tokens))
        activations = self._find_reusable_activations(edits, ())
        first_layer, index = len(activations.block_inputs) - 1, batch.decision_index
        if not first_layer:
            activations.on_activation(batch, INPUT_SITE, self._embedded)
        outputs = step.run_blocks(self._contexts, batch, activations.block_inputs[-1], first_layer)
        before, after = outputs.activations[:, index, :, None, None].unbind(1)
        for kind, columns in step.shape.columns.items():
            activations.add_layers(first_layer, kind, before[..., columns].unbind(), after[..., columns].unbind())
        activations.weights.update(enumerate(outputs.weights[:, index, None].unbind(), first_layer))
        activations.block_inputs += step.get_residuals(outputs).contiguous()[:, None].unbind()
        activations.extra_outputs = dict(step.extra_outputs)
        activations.outputs = activations.block_inputs[-1][:, index:]
        return activations
