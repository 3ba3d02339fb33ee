"""The study pipeline: survey the prompts, design the test, run it and aggregate."""

import numpy as np

from explorer.analysis.query import QueryMapper
from explorer.core.events import Emit, Progress
from explorer.core.scenario import Prompt
from explorer.core.study import PromptRow, ScenarioSummary, Study
from explorer.core.units import Unit
from explorer.experiments.checkpoint import Checkpoint
from explorer.experiments.runner import BatchRunner
from explorer.experiments.study import verdicts
from explorer.experiments.study.design import MIN_GROUP_SIZE, UnitSelector
from explorer.experiments.study.groups import NEITHER, PairSigns, PromptOutcome, sort_by_frequency, validate_groups
from explorer.experiments.study.pairs import find_paired_circuit
from explorer.experiments.study.recurrence import compute_unit_rows
from explorer.experiments.study.stages import StudyStages
from explorer.experiments.study.survey import ModelSummaryQuery, TrialResult
from explorer.model.structure.features import FeatureLayout


def run_study(
    map_queries: QueryMapper, prompts: tuple[Prompt, ...], seed: int, emit: Emit, favoured: tuple[Unit, ...] = ()
) -> Study:
    """Run a study. Its checkpoint is kept until the result has been saved."""
    validate_groups(prompts)
    ((_, (model, features)),) = map_queries([ModelSummaryQuery()])
    checkpoint = Checkpoint(model, prompts, seed)
    with checkpoint.acquire_lock():
        prompts = checkpoint.restore_dates()
        stages = StudyStages(BatchRunner(map_queries, emit, checkpoint), prompts)
        return _StudyRunner(stages, prompts, features, emit).run_stages(seed, favoured)


class _StudyRunner:
    def __init__(self, stages: StudyStages, prompts: tuple[Prompt, ...], features: FeatureLayout, emit: Emit) -> None:
        self._stages, self._prompts, self._features, self._emit = stages, prompts, features, emit
        self._scenarios = tuple(dict.fromkeys(prompt.scenario for prompt in prompts))

    def run_stages(self, seed: int, favoured: tuple[Unit, ...]) -> Study:
        outcomes, names = self._stages.survey_prompts()
        indices, groups = range(len(self._prompts)), sort_by_frequency(names.values())
        numbers = np.array([groups.index(names[index]) if index in names else -1 for index in indices])
        labels = np.where(numbers > 1, -1, numbers)
        gaps = np.array([self._stages.surveys[index].gap if index in outcomes else np.nan for index in indices])
        get_signs = PairSigns(outcomes, labels)
        signs = get_signs(labels)

        self._emit(Progress("choosing the consensus units"))
        selector = UnitSelector(self._features, gaps, self._stages.load_features, get_signs)
        design = selector.build_design(labels, seed)
        trials = self._stages.run_trials(outcomes, gaps, design)
        measured = {index: trial.effects for index, trial in trials.items() if trial.effects}
        rows = [self._build_undecided_row(index) for index in indices]
        for index, prompt_outcome in outcomes.items():
            rows[index] = self._complete_row(rows[index], index, prompt_outcome, trials[index], int(signs[index]))
            rows[index] = rows[index].replace_fields(group=names[index])

        def load_signed(index: int) -> np.ndarray:
            return self._stages.load_features(index) * np.array([[1], [signs[index]]], np.float32)

        members = [np.flatnonzero(numbers == group) for group in range(len(groups))]
        consensus, contrast = (design.real.units, design.contrast) if design else ((), None)
        units, effects = compute_unit_rows(
            self._features, members, signs * gaps, load_signed, consensus, contrast, seed, favoured
        )
        outcome = verdicts.evaluate_held_out(design, measured)
        study = Study(
            scenarios=self._scenarios,
            prompts=tuple(rows),
            groups=groups,
            units=units,
            effects=effects,
            gap_changes=outcome.gap_changes,
            convergence=outcome.convergence,
            shuffled=outcome.shuffled,
            verdicts=(verdicts.evaluate_recurrence(units, list(map(len, members))), *outcome.verdicts),
            scenario_summaries=self._summarize_scenarios(rows, selector, labels),
            seed=seed,
            emergence_version=2,
        )
        if not (pairs := self._stages.build_pairs(outcomes)):
            return study
        circuit, verdict = find_paired_circuit(pairs, self._stages.evaluate_pairs, self._features.layout, seed)
        return study.replace_fields(circuit=circuit, verdicts=(*study.verdicts, verdict))

    def _build_undecided_row(self, index: int) -> PromptRow:
        prompt, survey = self._prompts[index], self._stages.surveys[index]
        return PromptRow(
            prompt.text,
            self._scenarios.index(prompt.scenario),
            prompt.options,
            prompt.group,
            "no decision",
            survey.problem,
            remarks=survey.remarks,
            expected=prompt.expected,
            contrast=prompt.contrast,
            messages=prompt.messages,
        )

    def _complete_row(
        self, row: PromptRow, index: int, outcome: PromptOutcome, trial: TrialResult, sign: int
    ) -> PromptRow:
        survey = self._stages.surveys[index]
        return row.replace_fields(
            status="wrong" if outcome.is_wrong else "ok",
            detail=(outcome.taken or NEITHER).strip(),
            pair=outcome.decision.pair[::sign],
            gap=sign * survey.gap,
            emergence=survey.emergence,
            commitment=trial.commitment,
            gap_change=sign * trial.effects[0] if trial.effects else None,
        )

    def _summarize_scenarios(
        self, rows: list[PromptRow], selector: UnitSelector, labels: np.ndarray
    ) -> tuple[ScenarioSummary, ...]:
        if len(self._scenarios) < 2:
            return ()
        summaries, first = [], None
        for index, scenario in enumerate(self._scenarios):
            mask = np.array([row.scenario == index for row in rows])
            has_enough = min(np.sum(mask & (labels == group)) for group in (0, 1)) >= MIN_GROUP_SIZE // 2
            units = set(selector.select_units(labels, mask)[0].units) if has_enough else set()
            first = units if first is None else first
            wrong_count = sum(row.status != "ok" for row in rows if row.scenario == index)
            shared = len(units & first) if units and first else None
            summaries.append(ScenarioSummary(scenario.name, int(mask.sum()), wrong_count, shared, len(units)))
        return tuple(summaries)
