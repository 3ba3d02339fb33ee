"""Convert a format 1 step to the equivalent state and query results."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from explorer.analysis.certainty import Certainty, build_certainty_query
from explorer.analysis.contrast import ContrastStats, strip_scenario
from explorer.analysis.decision import build_full_option_query
from explorer.analysis.effects import UnitEffectsQuery
from explorer.analysis.flip import FlipQuery, FlipResult
from explorer.analysis.generation import ConversationQuery, RerunQuery
from explorer.analysis.gradient import InputGradientQuery
from explorer.analysis.lens import Lens
from explorer.analysis.result_cache import ResultEntry, ResultMap
from explorer.analysis.units.description import UnitDescription, UnitDescriptionQuery
from explorer.analysis.units.estimates import EstimateQuery, UnitStats
from explorer.core.conversation import Conversation, Decision
from explorer.core.model import ModelInfo
from explorer.core.runs import ZERO, Intervention, Interventions, Patch, Scale
from explorer.core.scenario import Scenario
from explorer.core.study import Study
from explorer.core.targets import Node
from explorer.core.units import Kind, Unit
from explorer.experiments.check.tryout import TryoutQuery
from explorer.experiments.study.queries import StudyQuery
from explorer.session import consistency
from explorer.session import version1 as v1
from explorer.session.codec import DECODE_ERRORS, BlobDecoder
from explorer.workspace.records import Display, State, UndoState
from explorer.workspace.snapshot import Snapshot

_STATE_PARTS = ("model", "conversation", "experiment", "view", "rows")
_PERSISTENT_PARTS = ("baseline", "zeroed", "patched", "story", "flip", "branch", "tryout", "study")


@dataclass(frozen=True)
class _HistoryEntry:
    """A step's state. Format 1 stored no history, so it is derived from the step order."""

    state: State
    has_stale_certainty: bool


class Version1Upgrader:
    def __init__(
        self, iter_manifests: Callable[[], Iterator[tuple[str, str]]], create_decoder: Callable[[], BlobDecoder]
    ) -> None:
        """`iter_manifests` yields every step's action and manifest."""
        self._listed, self._decoder = iter_manifests, create_decoder

    def decode_snapshot(self, number: int, manifest_json: str, persistent_only: bool) -> tuple[Snapshot, list[str]]:
        names, entry, decoder = (_parse_manifest(manifest_json), self._history[number], self._decoder())
        parts, corrupt = _decode_parts(decoder, names, _STATE_PARTS), []
        for name in _PERSISTENT_PARTS if persistent_only else v1.PARTS.keys() - _STATE_PARTS:
            try:
                parts |= _decode_parts(decoder, names, (name,))
            except DECODE_ERRORS:
                corrupt.append(name)
        if entry.has_stale_certainty:
            parts.pop("certainty", None)
        model = _convert_record(ModelInfo, parts["model"])
        consistency.validate_layout(model.layout)
        state = entry.state.replace_fields(display=_convert_display(parts["view"]), rows=parts.get("rows"))
        conversation_entry = (state.branches[state.current.branch].origin, _convert_conversation(parts["conversation"]))
        snapshot = Snapshot(state, model, ResultMap([conversation_entry]), recorded=True)
        consistency.validate_state(snapshot)
        if study := parts.get("study") and _convert_record(Study, parts["study"]):
            query = StudyQuery.from_study(study)
            snapshot = _add_results(snapshot.replace_fields(state=state.replace_fields(study=query)), [(query, study)])
        if snapshot.baseline_query and (baseline := parts.get("baseline")):
            snapshot = _add_results(snapshot, [(snapshot.baseline_query, Lens(baseline.logprobs, baseline.top))])
        if snapshot.run and (flip := parts.get("flip")):
            search, flip_result = _convert_flip(snapshot, flip)
            state = snapshot.state.update_current(flip=None if search.run == snapshot.run else search)
            snapshot = _add_results(snapshot.replace_fields(state=state), [(search, flip_result)])
        return _add_results(snapshot, list(_convert_results(snapshot, parts))), corrupt

    @cached_property
    def _history(self) -> list[_HistoryEntry]:
        history: list[_HistoryEntry] = []
        state, curves = State(()), dict[str | None, object]()
        for action, manifest_json in self._listed():
            is_stale = False
            with suppress(*DECODE_ERRORS):  # such a step is refused when it is asked for
                names = _parse_manifest(manifest_json)
                parts = _decode_parts(self._decoder(), names, _STATE_PARTS[1:4])
                state = _apply_step(state, action, parts)
                # A curve could outlive its reply. It belongs to the first that it was stored with.
                threads = [thread.ids for thread in parts["conversation"].threads]
                is_stale = curves.setdefault(names.get("certainty"), threads) != threads
            history.append(_HistoryEntry(state, is_stale))
        return history


def _decode_parts(decoder: BlobDecoder, names: dict[str, str], requested: tuple[str, ...]) -> dict[str, Any]:
    return {part: decoder.decode_value(names[part], v1.PARTS[part]) for part in requested if part in names}


def _parse_manifest(manifest_json: str) -> dict[str, str]:
    return msgspec.json.decode(manifest_json, type=dict[str, str])


def _convert_record[T](record_type: type[T], old: object) -> T:
    """Convert `old` to `record_type` by field name, with format 1's defaults filled in."""
    arrays: list[np.ndarray] = []

    def store_array(array: np.ndarray) -> int:
        arrays.append(array)
        return len(arrays) - 1

    plain = msgspec.to_builtins(old, enc_hook=store_array)
    return msgspec.convert(plain, record_type, dec_hook=lambda _, index: arrays[index])


def _add_results(snapshot: Snapshot, results: list[ResultEntry]) -> Snapshot:
    valid = [entry for entry in results if consistency.is_valid_result(*entry, snapshot.layout)]
    return snapshot.replace_fields(results=ResultMap([*snapshot.results, *valid]))


def _convert_conversation(old: v1.Conversation) -> Conversation:
    conversation = _convert_record(Conversation, old).mark_tool_results()
    return conversation.replace_fields(
        decisions=tuple(_convert_decision(old.scenario, decision) for decision in old.decisions)
    )


def _convert_decision(scenario: v1.Scenario, old: v1.Decision) -> Decision:
    """Convert a decision. Format 1 included a command's leading space in its options."""
    decision = _convert_record(Decision, old)
    named = {*scenario.options, *(option for stage in scenario.stages for option in stage)}
    first, second = (o.replace_fields(text=o.text.strip()) if o.text.strip() in named else o for o in decision.options)
    return decision.replace_fields(options=(first, second), leading_text=decision.pair[0].removesuffix(first.text))


def _convert_interventions(old: tuple[v1.Intervention, ...], patch: Patch) -> Interventions:
    return tuple(
        Intervention(
            Node(_convert_record(Unit, edit.unit), edit.scope), patch if edit.mode == "patch" else Scale(edit.factor)
        )
        for edit in old
    )


def _convert_display(view: v1.View) -> Display:
    names = ("layer", "whole_model", "order", "side", "linear", "sink", "template", "described")
    views = {"conversation": view.tint, "lens": view.chart, "units": view.listing}
    return _convert_record(Display, {name: getattr(view, name) for name in names} | {"views": views})


def _apply_step(state: State, action: str, parts: dict[str, Any]) -> State:
    """Return the state after a format 1 step.

    Format 1 tables always held the effects at the decision, so the scope stays "decision".
    """
    conversation, view, experiment = (
        _convert_conversation(parts["conversation"]),
        parts["view"],
        parts.get("experiment"),
    )
    is_first = not state.branches
    state, branch = _add_branch(state, conversation, action)
    decision = _convert_decision(parts["conversation"].scenario, experiment.decision) if experiment else None
    decisions = conversation.decisions
    fields = {
        "branch": branch,
        "decision": len(decisions)
        if decision is None
        else decisions.index(decision)
        if decision in decisions
        else decision,
        "interventions": _convert_interventions(experiment.interventions if experiment else view.carried, Patch()),
        "contrast": view.own_contrast,
        "options": conversation.options,
        "gap_before_edit": view.gap_before_edit,
    }
    if is_first:
        return state.replace_fields(current=UndoState(**fields))
    if action in ("undo", "taken back") and state.past:
        state = state.undo_change()
    elif action == "redo" and state.future:
        state = state.redo_change()
    elif state.current != state.current.replace_fields(**fields):
        return state.push_history(**fields)
    return state.update_current(**fields)


def _add_branch(state: State, conversation: Conversation, action: str) -> tuple[State, int]:
    """Return the state with a branch for `conversation`, and that branch's index.

    A finished conversation is kept as generated. An interrupted reply is regenerated.
    """
    opening, messages = conversation, conversation.messages
    if conversation.stop is None:
        truncated = messages[:-1] if messages[-1].role == "assistant" else messages
        opening = conversation.replace_fields(messages=truncated, threads=(), decisions=())
    return state.add_branch(ConversationQuery(opening=opening), action)


def _convert_flip(snapshot: Snapshot, flip: v1.Flip) -> tuple[FlipQuery, FlipResult]:
    patch, is_patching = Patch(snapshot.contrast), flip.trial == "patch"
    kinds: tuple[Kind, ...] = (Kind.HEAD if flip.heads else Kind.NEURON,)
    if is_patching or not len(snapshot.layout.get_rows(kinds)):
        kinds = (Kind.NEURON, Kind.HEAD)
    start = snapshot.baseline_run.add_interventions(_convert_interventions(flip.start, patch))
    return (
        FlipQuery(start, snapshot.scored, patch if is_patching else ZERO, kinds, "decision"),
        FlipResult(_convert_interventions(flip.interventions, patch), flip.gaps, flip.top_token, flip.other_is_top),
    )


def _convert_results(snapshot: Snapshot, parts: dict[str, Any]) -> Iterator[ResultEntry]:
    run, decision, lens_query = snapshot.run, snapshot.decision, snapshot.lens_query
    if run is None or decision is None or lens_query is None:
        return
    scored, contrast = decision.scored, snapshot.contrast
    if lens := parts.get("lens"):
        yield lens_query, Lens(lens.logprobs, lens.top, parts.get("attention"))
    if units := parts.get("units"):
        patched_from = None if units.patch_estimated is None else contrast
        yield (EstimateQuery(run, scored, "decision", patched_from), _convert_record(UnitStats, units))
    for name, change in (("zeroed", ZERO), ("patched", Patch(contrast))):
        if (effects := parts.get(name)) is not None and effects.ndim == 1:
            rows = np.flatnonzero(~np.isnan(effects))
            yield (UnitEffectsQuery(run, scored, change, "decision", tuple(rows.tolist())), effects[rows])
    if snapshot.contrast_query and (stats := parts.get("contrast")):
        yield snapshot.contrast_query, _convert_record(ContrastStats, stats)
    if (gradient := parts.get("gradient")) is not None:
        yield InputGradientQuery(run, scored), gradient
    if story := parts.get("story"):
        description = UnitDescription(story.promotes, story.suppresses, story.firing)
        yield UnitDescriptionQuery(run, _convert_record(Unit, story.unit)), description
    if (logprobs := parts.get("whole_logprobs")) and (endings := build_full_option_query(snapshot)):
        yield endings, logprobs
    if (curve := parts.get("certainty")) and (traced := build_certainty_query(snapshot)):
        yield traced, _convert_record(Certainty, curve)
    if branch := parts.get("branch"):
        original = snapshot.conversation
        rerun = _convert_conversation(branch).replace_fields(
            fork_index=branch.given, preamble_length=min(original.preamble_length, branch.given)
        )
        yield RerunQuery(decision, run, opening=original), rerun
    if (tryout := parts.get("tryout")) and tryout.prompts:
        scenario = _convert_record(Scenario, tryout.prompts[0].scenario)
        questions = tuple((prompt.text, prompt.group, prompt.options) for prompt in tryout.prompts)
        yield (TryoutQuery(run, scored, strip_scenario(scenario), scenario.preamble, questions), tryout.gaps)
