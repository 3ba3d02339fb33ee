"""The measured effects of many variants of a run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from explorer.core.alignment import count_common_prefix
from explorer.core.runs import Intervention, Metric, Run
from explorer.model.execution import grouping
from explorer.model.execution.executor import Executor
from explorer.model.execution.grouping import EditVariant, PlanVariant
from explorer.model.execution.runner import Runner
from explorer.model.interventions.edits import Edit, Plan, diff_edits, get_sender_edits
from explorer.model.interventions.path_receivers import IndexedReceivers, ReceiverCapture
from explorer.model.interventions.plans import Planner

EffectBatches = Iterator[tuple[np.ndarray, np.ndarray]]  # indices of variants, and their effects


class EffectMeasurer:
    def __init__(self, executor: Executor, get_planner: Callable[[Run], Planner], run: Run, metric: Metric) -> None:
        self._executor, self._get_planner, self._metric = executor, get_planner, metric
        self._planner = get_planner(run)
        self._plan, self._paths = self._planner.plan, get_sender_edits(self._planner.plan.edits)

    def measure_variants(self, variants: Sequence[Sequence[Intervention]]) -> EffectBatches:
        added, replanned, unchanged = [], [], []
        receivers_by_sender: dict[Edit, IndexedReceivers] = defaultdict(list)
        for index, variant in enumerate(variants):
            edits = self._planner.build_variant_edits(variant)
            if edits and (row := self._prepare_for_batch(EditVariant.from_edits(index, edits))):
                if len(edits) == 1 and edits[0].receiver and not self._paths:
                    receivers_by_sender[edits[0].replace_fields(receiver=None)].append((index, edits[0].receiver))
                else:
                    added.append(row)
            elif edits == () or (plan := self._plan_variant(variant)) == self._plan:
                unchanged.append(index)
            else:
                replanned.append(PlanVariant(self._find_divergence(plan), index, plan))
        if unchanged:
            yield np.array(unchanged), np.zeros(len(unchanged), np.float32)
        yield from self._run_batches(added, self._measure_batch)
        yield from self._measure_single_paths(receivers_by_sender)
        yield from self._measure_replanned(replanned) if replanned else ()

    def _prepare_for_batch(self, row: EditVariant) -> EditVariant | None:
        if self._paths and get_sender_edits(row.edits):  # the runner must cover every path
            row = row._replace(first=min(row.first, *(edit.start for edit in self._paths)))
        return row if self._executor.can_batch_from(self._plan, row.first) else None

    def _plan_variant(self, variant: Sequence[Intervention]) -> Plan:
        return self._get_planner(self._planner.run.add_interventions(variant)).plan

    def _run_batches[Result](
        self, added: list[EditVariant], measure: Callable[[Runner, Sequence[EditVariant]], Result]
    ) -> Iterator[Result]:
        """Yield `measure` of each batch of `added`, with rows ordered from the lowest layer up."""

        def measure_ascending(runner: Runner, batch: Sequence[EditVariant]) -> Result:
            return measure(runner, batch[::-1])

        for rows in self._executor.group_variants(added):
            runner = self._executor.get_runner(self._plan, rows[-1].first)
            rows_per_variant = max(len({edit.receiver for edit in get_sender_edits(row.edits)}) for row in rows)
            rows_per_variant += 1 + len({edit.receiver for edit in self._paths})
            size = max(1, grouping.get_max_rows(runner) // rows_per_variant - 1)
            if len(runner.tokens) == runner.output_count or len(rows) > size:
                runner.warm_cache(self._plan.edits)
            for group in grouping.group_by_depth(rows):
                yield from grouping.map_batches(group, size, partial(measure_ascending, runner))

    def _measure_batch(self, runner: Runner, rows: Sequence[EditVariant]) -> tuple[np.ndarray, np.ndarray]:
        """Return the variant indices and effects of `rows`.

        The baseline is an unedited row of the same batch, so the rounding of other code paths does
        not affect the result.
        """
        gaps = self._compute_gaps(runner.compute_outputs(self._plan.edits, [(), *(row.edits for row in rows)]))
        return np.array([row.variant_index for row in rows]), gaps[1:] - gaps[0]

    def _measure_single_paths(self, by_sender: dict[Edit, IndexedReceivers]) -> EffectBatches:
        """Compute all receivers' values with one row per sender, then measure setting each."""

        def capture_receivers(runner: Runner, rows: Sequence[EditVariant]) -> list[EditVariant]:
            observer = ReceiverCapture(runner.structure, [(row.edits[0], by_sender[row.edits[0]]) for row in rows])
            runner.compute_outputs(self._plan.edits, [(), *(row.edits for row in rows)], observer)
            return observer.variants

        for variants in self._run_batches(
            [EditVariant.from_edits(0, (sender,)) for sender in by_sender], capture_receivers
        ):
            yield from self._run_batches(variants, self._measure_batch)

    def _measure_replanned(self, variants: list[PlanVariant]) -> EffectBatches:
        executor, base = self._executor, self._plan
        runner = executor.get_runner(base)  # keeps the shared prefix cached
        gap = self._compute_gaps(runner.get_activations(base.edits).outputs)

        def measure_batch(rows: Sequence[PlanVariant]) -> tuple[np.ndarray, np.ndarray]:
            outputs = executor.compute_plan_outputs(base, [row.plan for row in rows], rows[-1].first)
            return np.array([row.variant_index for row in rows]), self._compute_gaps(outputs) - gap

        can_stack = partial(executor.can_stack_plans, base)
        for rows in grouping.group_by_area(variants, grouping.get_max_rows(runner), can_stack):
            yield from grouping.map_batches(rows, len(rows), measure_batch)

    def _find_divergence(self, plan: Plan) -> int:
        base = self._plan
        starts = (edit.start for edit in diff_edits(plan.edits, base.edits))
        return min(count_common_prefix(plan.ids, base.ids), plan.decision, base.decision, *starts)

    def _compute_gaps(self, outputs: Tensor) -> np.ndarray:
        return self._executor.output.compute_gaps(outputs, self._metric).cpu().numpy()
