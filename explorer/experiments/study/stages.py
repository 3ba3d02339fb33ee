"""A study's passes over its prompts: the queries of each stage."""

import math
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from itertools import batched
from statistics import fmean
from typing import Any

import numpy as np

from explorer.analysis.query import Query
from explorer.core.conversation import Decision
from explorer.core.runs import Contrast, Run
from explorer.core.scenario import Prompt
from explorer.errors import UserError
from explorer.experiments.runner import BatchRunner
from explorer.experiments.study.design import StudyDesign
from explorer.experiments.study.groups import (
    PromptOutcome,
    assign_groups,
    normalize_option_order,
    select_compared_options,
    select_pair,
    sort_by_frequency,
)
from explorer.experiments.study.pairs import PairCircuitQuery, PairJob, PairResult
from explorer.experiments.study.survey import (
    PROMPTS_PER_JOB,
    OppositeMean,
    PromptSurvey,
    PromptSurveyQuery,
    TrialPlan,
    TrialQuery,
    TrialResult,
)


class StudyStages:
    def __init__(self, runner: BatchRunner, prompts: tuple[Prompt, ...]) -> None:
        self._runner, self._prompts = runner, normalize_option_order(prompts)
        self.surveys: dict[int, PromptSurvey] = {}  # by prompt index
        self._survey_stages: dict[int, str] = {}  # the stage that produced each of `surveys`

    def survey_prompts(self) -> tuple[dict[int, PromptOutcome], dict[int, str]]:
        """Return the outcome and the group of each prompt that reaches a decision.

        The scored pair depends on the groups, which may depend on the outcomes. The supplied groups
        serve as a first guess, and the prompts for which it was wrong are scored again.
        """
        guess = sort_by_frequency(prompt.group for prompt in self._prompts)[:2]
        outcomes = self._run_survey("survey", "reading prompts", range(len(self._prompts)), guess)
        if not outcomes:
            raise UserError(f"No prompt reaches a decision. The first: {self.surveys[0].problem}")
        names = assign_groups(self._prompts, outcomes)
        compared = select_compared_options(names, outcomes)
        to_rescore = [
            index
            for index, outcome in outcomes.items()
            if select_pair(self._prompts[index], outcome.decision, compared) != outcome.decision.pair
        ]
        if to_rescore:
            outcomes = self._run_survey("rescore", "scoring on one pair", to_rescore, compared)
        return outcomes, {index: names[index] for index in outcomes}

    def _run_survey(
        self, stage: str, label: str, indices: Iterable[int], options: tuple[str, ...]
    ) -> dict[int, PromptOutcome]:
        """Score the prompts at `indices` on `options`, and return the outcomes of all prompts."""
        jobs = {index: (self._prompts[index], options) for index in indices}
        self.surveys |= self._run_stage(stage, label, PromptSurveyQuery, PromptSurvey, jobs, jobs.__getitem__)
        self._survey_stages |= dict.fromkeys(jobs, stage)
        return {
            index: PromptOutcome.from_decision(self._prompts[index], survey.decision, survey.margin)
            for index, survey in self.surveys.items()
            if survey.decision
        }

    def _run_stage[R](
        self,
        stage: str,
        label: str,
        make_query: Callable[[Any], Query[Any]],
        record_type: type[R],
        indices: Collection[int],
        make_job: Callable[[int], Any],
    ) -> dict[int, R]:
        """Return the record of each prompt at `indices`. Jobs are built when they are submitted."""
        records = self._runner.run_stage(
            stage,
            label,
            list(batched(indices, PROMPTS_PER_JOB)),
            lambda batch: make_query(tuple(map(make_job, batch))),
            record_type,
        )
        return dict(zip(indices, records, strict=True))

    def load_features(self, index: int) -> np.ndarray:
        return self._runner.load_array(self._survey_stages[index], index)

    def build_pairs(self, outcomes: dict[int, PromptOutcome]) -> dict[int, PairJob]:
        """Return a job for each prompt that has its own contrast."""
        decisions = {index: outcome.decision for index, outcome in outcomes.items() if self._prompts[index].contrast}
        return {
            index: PairJob(Run(decision.ids), decision.scored, _build_prompt_contrast(self._prompts[index], decision))
            for index, decision in decisions.items()
        }

    def evaluate_pairs(self, stage: str, label: str, pairs: dict[int, PairJob]) -> dict[int, PairResult]:
        return self._run_stage(stage, label, PairCircuitQuery, PairResult, pairs, pairs.__getitem__)

    def run_trials(
        self, outcomes: dict[int, PromptOutcome], gaps: np.ndarray, design: StudyDesign | None
    ) -> dict[int, TrialResult]:
        sides: dict[frozenset[str], dict[str, list[int]]] = {}  # by pair, then by its winner
        for index, outcome in outcomes.items():
            winner = outcome.decision.get_winner(outcome.margin).text.strip()
            sides.setdefault(outcome.option_set, {}).setdefault(winner, []).append(index)

        @lru_cache(2)
        def compute_winner_mean(options: frozenset[str], winner: str) -> OppositeMean | None:
            if not (members := sides[options].get(winner)):
                return None
            total = sum(self.load_features(index)[0] for index in members)
            return fmean(abs(outcomes[index].margin) for index in members), np.asarray(total) / len(members)

        def build_plan(index: int) -> TrialPlan:
            prompt, decision, gap = (self._prompts[index], outcomes[index].decision, float(gaps[index]))
            own = _build_prompt_contrast(prompt, decision)
            margin = outcomes[index].margin
            loser = decision.get_winner(-margin).text.strip()
            mean = None if own.prompts else compute_winner_mean(outcomes[index].option_set, loser)
            opposite = mean and (math.copysign(mean[0], -margin), mean[1])
            return TrialPlan(
                decision,
                gap,
                margin,
                design.build_batch(index) if design else [],
                opposite,
                own if own.prompts else None,
            )

        order = [index for pair in sides.values() for members in pair.values() for index in members]
        trials = self._run_stage("trial", "intervening", TrialQuery, TrialResult, order, build_plan)
        return {index: trials[index] for index in outcomes}


def _build_prompt_contrast(prompt: Prompt, decision: Decision) -> Contrast:
    preamble = prompt.messages[:-1] or prompt.scenario.preamble
    return Contrast(prompt.scenario, preamble, decision.pair, prompt.contrast)
