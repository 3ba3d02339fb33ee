"""A state with its known results: the input of every view and action."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Self

from explorer.analysis.query import Query
from explorer.analysis.result_cache import ResultEntry, ResultMap
from explorer.analysis.subject import Subject
from explorer.analysis.why.queries import WhyQuery
from explorer.core.conversation import Conversation
from explorer.core.model import ModelInfo
from explorer.core.runs import Intervention, get_row_nodes
from explorer.core.scenario import Prompt
from explorer.core.study import Study
from explorer.core.units import Unit
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.study.queries import StudyQuery
from explorer.formatting import format_count
from explorer.workspace.records import ActionResult, Branch, Display, State, UndoState

_NO_RESULTS = ResultMap()


@dataclass(frozen=True, eq=False, init=False)
class Snapshot(Subject):
    """The subject that `state` selects."""

    state: State = field(kw_only=True)

    def __init__(
        self,
        state: State,
        model: ModelInfo | None = None,
        results: ResultMap = _NO_RESULTS,
        recorded: bool = False,
        fallbacks: dict[str, Any] | None = None,
    ) -> None:
        current, origin = state.current, state.branches[state.current.branch].origin
        choices = current.decision, current.interventions, current.scope, current.contrast
        super().__init__(
            origin, model, results, *choices, recorded, fallbacks or {}, current.argument, current.cause_contrast
        )
        object.__setattr__(self, "state", state)

    def replace_fields(self, **changes: Any) -> Self:
        names = ("state", "model", "results", "recorded", "fallbacks")
        return type(self)(**{name: getattr(self, name) for name in names} | changes)

    @classmethod
    def from_experiment(cls, prompt: Prompt, model: ModelInfo, results: Iterable[ResultEntry], **queries: Any) -> Self:
        """Return a snapshot with only the `results` of a study or check that begins at `prompt`."""
        opening = Conversation.from_prompt(prompt, prompt.scenario.preamble)
        state = State.from_conversation(opening, UndoState(), Display())
        return cls(state.replace_fields(**queries), model, ResultMap(results))

    @property
    def current(self) -> UndoState:
        return self.state.current

    @property
    def display(self) -> Display:
        return self.state.display

    @property
    def branch(self) -> Branch:
        return self.state.branches[self.current.branch]

    @property
    def layer(self) -> int:
        return self.display.layer or 0

    def find_unit_intervention(self, unit: Unit) -> Intervention | None:
        """Return the intervention that the table row of `unit` represents, if any."""
        targets = get_row_nodes(unit)
        return next((item for item in self.current.interventions[::-1] if item.target in targets), None)

    @property
    def study(self) -> Study | None:
        return self.get_result(self.state.study)

    @property
    def is_study(self) -> bool:
        """Whether the snapshot has a study and no decision to show."""
        return self.study is not None and self.decision is None

    def iter_results(self) -> Iterator[tuple[Query[Any], Any]]:
        """Yield the results that a session stores: the run's, and those the state refers to."""
        run_results = dict(self.results.get_run_results(self.run)) if self.run else {}
        origin, flip, study = self.origin, self.current.flip, self.state.study
        others: list[Query[Any] | None] = [origin, self.argument_query, self.baseline_query, self.spaced_query]
        others += [self.contrast_query, flip, self.current.circuit, study, *self.state.checks]
        # The cause is that of the baseline, under any intervention.
        baseline_results = self.results.get_run_results(self.baseline_run) if self.decision else {}
        others += [query for query in baseline_results if isinstance(query, WhyQuery)]
        results = {query: self.get_result(query) for query in others if query is not None} | run_results
        return ((query, result) for query, result in results.items() if result is not None)


@dataclass(frozen=True)
class Step:
    action: str
    time: float
    snapshot: Snapshot
    note: str = ""
    lost: tuple[str, ...] = ()  # the stored names of the results that could not be read

    @classmethod
    def from_study(cls, study: Study, model: ModelInfo) -> Self:
        query = StudyQuery.from_study(study)
        snapshot = Snapshot.from_experiment(study.get_prompt(0), model, [(query, study)], study=query)
        return cls(f"study {format_count(len(study.prompts), 'prompt')}", time.time(), snapshot)

    @classmethod
    def from_check(cls, results: Sequence[tuple[CheckQuery, Any]], model: ModelInfo) -> Self:
        """`results` holds a check, and then any blame."""
        checks = tuple(check for check, _ in results)
        prompt = checks[0].variants[0].build_prompt(checks[0].questions[0])
        snapshot = Snapshot.from_experiment(prompt, model, results, checks=checks)
        return cls(f"check {format_count(len(checks[0].questions), 'question')}", time.time(), snapshot)


P = ParamSpec("P")
Action = Callable[Concatenate[Snapshot, P], ActionResult | None]
