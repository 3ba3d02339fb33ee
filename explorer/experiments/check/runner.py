"""Run checks from outside the engine, batch by batch, with checkpoints on disk."""

from dataclasses import dataclass, field

from explorer.analysis.query import QueryMapper
from explorer.core.checks import Replies, Variant
from explorer.core.events import Emit
from explorer.core.model import ModelInfo
from explorer.core.scenario import Prompt
from explorer.errors import UserError
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.checkpoint import Checkpoint
from explorer.experiments.runner import BatchRunner


@dataclass(frozen=True)
class CheckRunner:
    emit: Emit
    checkpoints: list[Checkpoint] = field(default_factory=list)

    def run_variants(
        self, map_queries: QueryMapper, model: ModelInfo, check: CheckQuery, label: str
    ) -> tuple[Replies, ...]:
        """Return each variant's replies. `label` is that of the `Progress` events."""
        inputs: list[Prompt | Variant] = [*check.variants, *check.questions]
        checkpoint = Checkpoint(model, inputs, check.reply, check.samples, check.validates_calls)
        self.checkpoints.append(checkpoint)
        results: list[Replies] = []
        with checkpoint.acquire_lock():
            dated, count = checkpoint.restore_dates(), len(check.variants)
            check = check.replace_fields(variants=dated[:count], questions=dated[count:])
            for replies in check.iter_replies(BatchRunner(map_queries, self.emit, checkpoint), label):
                if all(samples[0].problem and not samples[0].calls for samples in replies):  # it would pass vacuously
                    name, problem = check.variants[len(results)].name, replies[0][0].problem
                    raise UserError(f"{name} cannot be asked any question: {problem}")
                results.append(replies)
        return tuple(results)

    def delete_checkpoints(self) -> None:
        """Call this only after the results are saved or printed."""
        for checkpoint in self.checkpoints:
            checkpoint.delete_files()
