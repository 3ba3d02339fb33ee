"""Uncached forward passes over all tokens.

They are used for long gradients, and where incremental execution does not work.
"""

from collections.abc import Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from explorer.core.units import Kind, Site
from explorer.model.execution import checkpointing
from explorer.model.execution.activation_cache import RecentActivations
from explorer.model.execution.executor import Executor
from explorer.model.execution.output import OutputHead
from explorer.model.execution.runner import Runner
from explorer.model.interventions import hook_dispatch, hooks
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import Plan
from explorer.model.interventions.hooks import ActivationCapture, ActivationObserver, FocusInstaller
from explorer.model.structure import module_adapters
from explorer.model.structure.discovery import ModelStructure
from explorer.model.structure.module_adapters import transform_output


class FullForwardExecutor(Executor):
    """The fallback, which needs no key-value cache and uses the model's eager attention."""

    def __init__(self, output: OutputHead) -> None:
        super().__init__(output, "eager")

    def create_full_runner(self, plan: Plan, checkpoint_plan: Plan | None = None) -> Runner:
        return self._create_runner(plan, 0, RecentActivations())

    def compute_residuals(self, plan: Plan, first: int, retain: bool = True) -> Iterator[Tensor]:
        runner = self.create_full_runner(Plan(plan.ids, output_count=len(plan.ids) - first))
        yield runner.compute_outputs(plan.edits, [()])[0]

    def compute_site_values(self, plan: Plan, sites: Collection[Site], first: int) -> Iterator[dict[Site, Tensor]]:
        capture = ActivationCapture(unedited=sites)
        self.create_full_runner(plan).compute_outputs(plan.edits, [()], capture)
        yield {site: values[first:] for site, values in capture.unedited.items()}

    def _create_runner(self, plan: Plan, first: int, recent: RecentActivations) -> Runner:
        return FullForwardRunner(self.structure, plan, hooks.add_eager_focus, recent)


class FullForwardRunner(Runner):
    def __init__(
        self, structure: ModelStructure, plan: Plan, add_focus: FocusInstaller, recent: RecentActivations | None = None
    ) -> None:
        super().__init__(structure, range(len(plan.ids)), plan.output_count, recent)
        self._ids, self._add_focus = plan.ids, add_focus
        self._embedded: Tensor | None = None
        self.checkpoints: dict[int, Tensor] = {}  # block inputs for the backward pass, by layer

    def run_batch(
        self, batch: Batch, observer: ActivationObserver, overrides: hook_dispatch.Handlers | None = None
    ) -> Tensor:
        structure, outputs = self.structure, []

        def record_output(residuals: Tensor) -> Tensor:
            outputs.append(residuals)
            return residuals

        handlers = hooks.build_handlers(batch, observer, overrides, self._add_focus)
        if self._embedded is not None:
            enter = partial(module_adapters.transform_input, partial(self._replace_input, batch))
            hooks.add_handler(handlers, structure.blocks[0], enter)
        last = structure.points[len(structure.blocks) - 1, Kind.RESID].module
        hooks.add_handler(handlers, last, partial(transform_output, record_output))
        if self.checkpoints:
            gates = observer.get_gates(batch)
            handlers |= checkpointing.build_deferred_hooks(structure.blocks, dict(handlers), self.checkpoints, gates)
        else:
            lower = structure.blocks[: self._count_recomputed_blocks(batch, observer)]
            handlers |= checkpointing.build_checkpoint_hooks(lower, dict(handlers))
        tokens = torch.tensor([self._ids[self.tokens.start :]] * batch.size, device=structure.device)
        with torch.set_grad_enabled(observer.differentiable), hook_dispatch.use_hooks(handlers):
            structure.decoder(input_ids=tokens, use_cache=False)
            return batch.select_outputs(outputs.pop()).clone()  # a view would retain all tokens

    def _get_last_token_runner(self) -> Runner:
        """Return a runner that runs the last token as if it were the first.

        It starts from that token's own embedding, which may encode its position.
        """
        runner = FullForwardRunner(self.structure, Plan(self._ids), self._add_focus)
        runner.tokens, runner._embedded = (self.tokens[-1:], self.get_activations(()).residuals[0])
        return runner

    def _replace_input(self, batch: Batch, _: Tensor) -> Tensor:
        assert self._embedded is not None
        return self.structure.dataflow.stream.to_native(batch.expand_all_rows(self._embedded))
