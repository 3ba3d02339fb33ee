"""Steering, and checking a choice's changes against other questions."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from explorer.analysis.steering import SteeringVectorsQuery
from explorer.api.arguments import to_text_tuple
from explorer.api.base import ChoiceBase
from explorer.core.checks import Replies
from explorer.core.scenario import Prompt, Scenario
from explorer.datasets.prompts import PromptFile, PromptSet
from explorer.datasets.vectors import build_steering, validate_vector_path, write_vectors
from explorer.engine.client import EngineClient
from explorer.errors import UserError
from explorer.experiments.check import summary
from explorer.experiments.check.blame import BlamePlanQuery
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.verdicts import evaluate_check
from explorer.export.question_file import append_question_row, build_question_row
from explorer.figures.result import Result
from explorer.formatting import escape_text
from explorer.paths import expand_user
from explorer.workspace import checks, interventions

if TYPE_CHECKING:
    import pandas

# A file, the questions for each expected option, or just questions.
Questions = str | os.PathLike[str] | Mapping[str, Sequence[str]] | Sequence[str]


class CheckResult:
    def __init__(self, check: CheckQuery, replies: tuple[Replies, ...], engine: EngineClient) -> None:
        self._verdict = verdict = evaluate_check(check, replies)
        self._replies, self._engine = replies, engine
        data = summary.serialize_check(verdict)
        self.variants: list[dict[str, Any]] = data["variants"]
        self.fixed: list[str] = data["fixed"]
        self.broken: list[str] = data["broken"]
        self.untested: list[dict[str, Any]] = data["untested"]
        self.passes = verdict.passes

    @property
    def margins(self) -> Result:
        """Questions × variants: the generated option's margin, negative where it is wrong."""
        return summary.build_margin_result(self._verdict)

    def blame(self) -> Result:
        """Return what removing each part of the last variant's prompt fixes and breaks."""
        plan = self._engine.run_query(BlamePlanQuery(self._verdict.check))
        replies = self._engine.run_query(plan.resume_from(self._replies[-1:]))
        return summary.build_blame_result(evaluate_check(plan, replies))

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each variant and question, and for each row or column that was not read."""
        import pandas

        return pandas.DataFrame(summary.flatten_rows(self._verdict))

    def _repr_png_(self) -> bytes:
        return self.margins._repr_png_()

    def __repr__(self) -> str:
        return "\n".join(escape_text(text) for _, text in summary.summarize_check(self._verdict))


class ChecksMixin(ChoiceBase):
    def steer(self, unit: str | os.PathLike[str], factor: float = 1.0) -> Self:
        """Add `factor` times the steering vector toward the other option.

        `unit` is a unit name or the path of a saved vector.
        """
        self._compute_lenses()  # which option is the other one
        return self._apply_action(interventions.add_interventions, build_steering(os.fspath(unit), factor))

    def save_vector(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the unscaled steering vectors to `path` as safetensors, keyed by unit name."""
        validate_vector_path(file := expand_user(os.fspath(path)), overwrite)
        vectors = self._engine.run_query(SteeringVectorsQuery(self._compute_snapshot().resolved))
        write_vectors(file, vectors, self._info)
        return file

    def append_question(self, path: str | os.PathLike[str], expected: str | Mapping[str, Any]) -> Path:
        """Append the conversation before this reply to the JSON Lines file `path`, for `check`.

        `expected` is an option, a call such as `restart(env="staging")`, `not NAME`, or a mapping
        with `name` and `arguments`.
        """
        label = expected if isinstance(expected, str) else json.dumps(dict(expected), ensure_ascii=False)
        append_question_row(build_question_row(self._compute_snapshot(), label), file := expand_user(os.fspath(path)))
        return file

    def check(self, questions: Questions | None = None) -> CheckResult:
        """Compare this choice's edits and interventions with the original on `questions`."""
        snapshot = self._compute_lenses()
        prompt_set: PromptSet | None
        if isinstance(questions, str | os.PathLike):
            prompt_set = checks.read_questions(snapshot, PromptFile(Path(questions), any_step=True))
        else:
            prompt_set = None if questions is None else build_prompt_set(questions, snapshot.conversation.scenario)
        query = checks.build_check(snapshot, prompt_set)
        return CheckResult(query, self._run_query(query), self._engine)


def build_prompt_set(questions: Mapping[str, Sequence[str]] | Sequence[str], scenario: Scenario) -> PromptSet:
    groups = questions if isinstance(questions, Mapping) else {"": questions}
    prompts = tuple(
        Prompt(text, scenario, group=label, expected=label)
        for label, texts in groups.items()
        for text in to_text_tuple(texts)
    )
    if not prompts:
        raise UserError("There are no questions to check. Give some.")
    return PromptSet(prompts)
