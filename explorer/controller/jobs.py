"""Actions that start a job, and the callbacks that handle its result."""

from dataclasses import replace
from typing import Any

import numpy as np

from explorer.analysis.effects import EffectsQuery
from explorer.analysis.query import Query
from explorer.datasets.prompts import PromptSet, get_scenario_prompts
from explorer.errors import UserError, require_value
from explorer.experiments.check.blame import NOTHING_TO_BLAME, BlamePlanQuery
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.study.queries import StudyQuery
from explorer.formatting import format_count
from explorer.workspace import checks, conversations
from explorer.workspace.flips import STALE_RESULT
from explorer.workspace.records import ActionResult, Job
from explorer.workspace.snapshot import Snapshot


def start_measurement(snapshot: Snapshot, queries: list[Query[Any]], caption: str) -> ActionResult:
    return ActionResult(snapshot.state, caption, "measure", tuple(map(Job, queries)))


def start_sweep(snapshot: Snapshot, query: EffectsQuery, description: str) -> ActionResult:
    def on_sweep_done(snapshot: Snapshot, effects: np.ndarray) -> ActionResult:
        is_current = query.run == snapshot.run and query.scored == snapshot.scored
        status = f"is complete: {len(effects):,} measured." if is_current else f"has ended.{STALE_RESULT}"
        return ActionResult(snapshot.state, message=f"The sweep of {description} {status}")

    return ActionResult(snapshot.state, f"sweep {description}", jobs=(Job(query, on_sweep_done),))


def start_check(snapshot: Snapshot, prompt_set: PromptSet | None = None) -> ActionResult | None:
    """Check the current variant against the original, unless the last check still applies."""
    query = checks.build_check(snapshot, prompt_set)
    if prompt_set is None and checks.is_question_open(snapshot, query):
        return None
    state = snapshot.state.replace_fields(checks=(query,)).set_view("check", "questions")
    skipped = prompt_set.source.skipped if prompt_set and prompt_set.source else ()
    return ActionResult(
        state.set_cursor("check questions", 0),
        f"check {format_count(len(query.questions), 'question')}",
        jobs=(Job(query),),
        message=f"Left out {format_count(len(skipped), 'row')}, first {skipped[0]}" if skipped else "",
    )


def start_blame(snapshot: Snapshot) -> ActionResult:
    verdict = require_value(next(iter(checks.list_verdicts(snapshot)), None), "Wait for the check to end.")
    if not verdict.can_blame:
        raise UserError(NOTHING_TO_BLAME)

    def on_blame_planned(snapshot: Snapshot, plan: CheckQuery) -> ActionResult | None:
        if snapshot.state.checks[:1] != (verdict.check,):
            return None
        state = snapshot.state.replace_fields(checks=(verdict.check, plan)).set_view("check", "blame")
        return ActionResult(state, f"blame {format_count(len(plan.variants) - 1, 'part')}", jobs=(Job(plan),))

    return ActionResult(snapshot.state, jobs=(Job(BlamePlanQuery(verdict.check), on_blame_planned),))


def start_study(snapshot: Snapshot) -> ActionResult | None:
    query = build_study_query(snapshot)
    if query == snapshot.state.study and snapshot.study:
        return None
    caption = f"study {format_count(len(query.prompts), 'prompt')}"
    return ActionResult(snapshot.state.replace_fields(study=query), caption, jobs=(Job(query),))


def open_study_prompt(snapshot: Snapshot, index: int) -> ActionResult:
    """Open prompt `index` of the study, listing the consensus units if there are any."""
    study = require_value(snapshot.study, "There is no study yet.")
    result = conversations.ask_prompt(snapshot, study.get_prompt(index))
    return replace(result, state=result.state.set_view("units", "consensus" if study.consensus else "neurons"))


def build_study_query(snapshot: Snapshot) -> StudyQuery:
    """Return the study that this conversation came from, or one of its current scenario."""
    scenario, options, previous = (snapshot.conversation.scenario, snapshot.current.options, snapshot.state.study)
    if previous and any((p.scenario, p.options) == (scenario, options) for p in previous.prompts):
        return previous
    if previous and not (scenario.study or scenario.contrast):
        return StudyQuery.from_prompts(p.replace_fields(scenario=scenario, options=options) for p in previous.prompts)
    return StudyQuery.from_prompts(get_scenario_prompts(scenario, options))
