"""A whole study as one query."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import field

from explorer.analysis.query import Priority, Query
from explorer.core.events import Emit
from explorer.core.model import ModelInfo
from explorer.core.scenario import Prompt, Scenario
from explorer.core.study import Study
from explorer.core.units import Layout, Unit
from explorer.experiments.checkpoint import Checkpoint
from explorer.experiments.runner import make_local_mapper

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


class StudyQuery(Query[Study], frozen=True, dict=True):
    label = "studying"
    default_priority = Priority.LONG_JOB
    persistent = True
    scenarios: tuple[Scenario, ...] = field(name="scenarios")
    # each prompt's scenario stands once, above
    rows: tuple[tuple[int, Prompt], ...] = field(name="rows")
    seed: int = field(name="seed", default=0)
    # among units that tie for the last rows
    favoured: tuple[Unit, ...] = field(name="favoured", default=())

    @classmethod
    def from_prompts(cls, prompts: Iterable[Prompt], seed: int = 0) -> "StudyQuery":
        indices: dict[Scenario, int] = {}
        rows = [(indices.setdefault(p.scenario, len(indices)), p.replace_fields(scenario=Scenario())) for p in prompts]
        return cls(tuple(indices), tuple(rows), seed)

    @classmethod
    def from_study(cls, study: Study) -> "StudyQuery":
        return cls.from_prompts(map(study.get_prompt, range(len(study.prompts))), study.seed)

    @cached_property
    def prompts(self) -> tuple[Prompt, ...]:
        return tuple(prompt.replace_fields(scenario=self.scenarios[index]) for index, prompt in self.rows)

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Study:
        from explorer.experiments.study.runner import run_study  # not on the way to the first frame

        map_queries = make_local_mapper(context, emit)
        return run_study(map_queries, self.prompts, self.seed, emit, self.favoured)

    def release_checkpoint(self, model: ModelInfo) -> None:
        Checkpoint(model, self.prompts, self.seed).delete_files()

    def prepare_verification(self, stored: Study, layout: Layout) -> tuple["StudyQuery", Study]:
        """Prefer the stored units among ties, whose order in format 1 depended on the CPU."""
        if stored.emergence_version == 1:  # another definition, and no lens to apply today's to
            stored = stored.replace_fields(prompts=tuple(row.replace_fields(emergence=None) for row in stored.prompts))
        return self.replace_fields(favoured=tuple(row.unit for row in stored.units)), stored

    def to_comparable(self, result: Study, layout: Layout) -> object:
        """Drop the input file's metadata, and each row's pair, which format 1 did not store."""
        rows = tuple(row.replace_fields(pair=None, remarks=()) for row in result.prompts)
        return result.replace_fields(source=None, prompts=rows, emergence_version=1)

    def is_valid_result(self, result: Study, layout: Layout) -> bool:
        for row in result.units:
            layout.check_unit(row.unit)
        return (
            all(0 <= index < len(self.scenarios) for index, _ in self.rows)
            and result.effects.shape == (len(result.units), len(result.prompts))
            and bool(result.units)
            and any(row.gap is not None for row in result.prompts)
            and all(0 <= row.scenario < len(result.scenarios) for row in result.prompts)
            and all(len(row.groups) == len(result.groups) > 0 for row in result.units)
            and all(len(change.changes) == 2 <= len(result.groups) for change in result.gap_changes)
        )
