"""One decision under a set of interventions. A `Choice` is immutable."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec

from explorer.analysis.attention.weights import AttentionAnalysis
from explorer.analysis.certainty import CertaintyAnalysis
from explorer.analysis.contrast import PatchingAnalysis
from explorer.analysis.decision import (
    DecisionAnalysis,
    build_candidate_query,
    describe_contrast,
    get_option_logprobs,
    list_warnings,
)
from explorer.analysis.flip import FlipAnalysis, build_flip_query
from explorer.analysis.gradient import GradientAnalysis
from explorer.analysis.lens import GapQuery, LensAnalysis
from explorer.analysis.units.analysis import SweepAnalysis, UnitsAnalysis
from explorer.analysis.units.description import DescriptionAnalysis
from explorer.api.arguments import parse_option_pair, save_session, to_text_tuple
from explorer.api.checks import ChecksMixin
from explorer.api.circuits import CircuitsMixin
from explorer.api.why import WhyMixin
from explorer.api.words import WordsMixin
from explorer.core.conversation import ArgumentSelector
from explorer.core.runs import ZERO, Change, Intervention, Patch, Scale, format_interventions, is_flip
from explorer.core.scenario import Pair
from explorer.core.targets import QuotedText, parse_target
from explorer.core.units import Unit
from explorer.errors import require_value
from explorer.figures.result import Result
from explorer.formatting import escape_text, format_signed, quote_text
from explorer.registry import collect_findings, select_analyses
from explorer.workspace import conversations, interventions
from explorer.workspace.circuits import build_circuit_analysis
from explorer.workspace.flips import start_flip_search
from explorer.workspace.interventions import check_contrast


class Choice(WhyMixin, WordsMixin, CircuitsMixin, ChecksMixin):
    @property
    def gap(self) -> float:
        """log P(first option) − log P(second), under the interventions."""
        snapshot = self._compute_snapshot()
        if snapshot.lens is not None:
            return snapshot.lens.gap
        return self._run_query(GapQuery(require_value(snapshot.run), snapshot.scored))

    @property
    def baseline_gap(self) -> float:
        return require_value(self._compute_snapshot(lambda s: [s.baseline_query]).baseline).gap

    @property
    def flipped(self) -> bool:
        if None in self._compute_snapshot().scored:
            return self._compute_lenses().flipped
        return is_flip(self.baseline_gap, self.gap)

    @property
    def options(self) -> Pair:
        return require_value(self._compute_snapshot().decision).pair

    @property
    def probabilities(self) -> dict[str, float]:
        """The probability of every option, under the interventions."""
        snapshot = self._compute_snapshot(lambda s: (s.lens_query, build_candidate_query(s)))
        return {text: math.exp(p) for text, p in require_value(get_option_logprobs(snapshot)).items()}

    @property
    def tokens(self) -> list[str]:
        """The model's input tokens at the decision. Places index them from 0."""
        return list(self._compute_snapshot().pieces)

    @property
    def token_ids(self) -> list[int]:
        return list(self._compute_snapshot().baseline_run.ids)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(msgspec.to_builtins(self._compute_snapshot().conversation.messages))

    @property
    def interventions(self) -> list[str]:
        return list(map(str, self._compute_snapshot().current.interventions))

    def ablate(self, *places: str | Iterable[str]) -> Self:
        return self._apply_change(places, ZERO)

    def scale(self, place: str | Iterable[str], factor: float) -> Self:
        return self._apply_change([place], Scale.from_string(factor))

    def patch(self, *places: str | Iterable[str]) -> Self:
        """Replace the activations at `places` with their values on the contrast prompts."""
        self._require_contrast()
        return self._apply_change(places, Patch())

    def remove(self, *texts: str) -> Self:
        """Drop every token that overlaps each text."""
        return self._apply_action(interventions.add_interventions, [Intervention(QuotedText(text)) for text in texts])

    def clear(self) -> Self:
        return self._apply_action(interventions.clear_interventions)

    def flip(self, *, patching: bool = False, heads: bool = False) -> Self:
        """Return a choice with a small set of units zeroed or patched to flip the decision.

        If no such set is found, the interventions are unchanged.
        """
        snapshot = self._require_contrast() if patching else self._compute_snapshot()
        return self._apply_action(start_flip_search, build_flip_query(snapshot, patching, heads))

    def rerun(self) -> Self:
        """Return the same decision in the conversation regenerated under the interventions."""
        return self._apply_action(conversations.rerun_reply)._apply_action(conversations.enter_rerun)

    def decision(self, number: int) -> Self:
        """Return the conversation's decision `number`, counting from 1."""
        return self._apply_action(conversations.go_to_decision, number - 1)

    def argument(self, name: str) -> Self:
        """Return the decision at the argument `name` of the same reply."""
        return self._apply_action(conversations.go_to_argument, ArgumentSelector(name))

    def between(self, first: str, second: str) -> Self:
        """Return the decision at the same position with the options `first` and `second`."""
        current = require_value(self._compute_snapshot().decision)
        return self._apply_action(
            conversations.place_decision, current.thread, current.position, parse_option_pair((first, second))
        )

    def ask(self, question: str, *, contrast: str | Iterable[str] | None = None) -> Self:
        """Return the choice for a new `question`.

        A user-supplied contrast is kept unless `contrast` replaces it; `[]` clears it.
        """
        result = conversations.ask_question(self._compute_snapshot(), question)
        if contrast is not None:
            prompts = check_contrast(to_text_tuple(contrast))
            result = replace(result, state=result.state.update_current(contrast=prompts))
        return self._apply_result(result)

    def follow_up(self, text: str) -> Self:
        """Append `text` as the next user turn, or as the result of a user-played tool."""
        return self._apply_action(conversations.add_follow_up, text)

    def edit_system(self, text: str) -> Self:
        """Replace the system prompt with `text`, and score the same reply under it."""
        return self._apply_action(conversations.edit_system_prompt, text)

    def lens(self) -> Result:
        """Return the logit lens as layers × options."""
        return self._compute_result(LensAnalysis())

    def attention(self, layer: int | None = None) -> Result:
        """Return heads × tokens attention in `layer`, by default the emergence layer."""
        return self._compute_result(AttentionAnalysis(self._validate_layer(layer)))

    def gradient(self) -> Result:
        """Return gradient × input at each token."""
        return self._compute_result(GradientAnalysis())

    def certainty(self) -> Result:
        """Return both options' scores and the entropy before each token of the reply."""
        return self._compute_result(CertaintyAnalysis())

    def patching_curve(self) -> Result:
        """Return the gap with each layer's residual patched, and no other intervention."""
        self._require_contrast()
        return self._compute_result(PatchingAnalysis())

    def describe(self, unit: str) -> dict[str, Any]:
        """Return what `unit` `promotes` and `suppresses`, and its `firing` at each token."""
        self._info.layout.check_unit(parsed := Unit.from_string(unit))
        snapshot = self._run_analysis(analysis := DescriptionAnalysis(parsed))
        description = require_value(analysis.get_description(snapshot))
        return {
            "promotes": list(description.promotes),
            "suppresses": list(description.suppresses),
            "firing": analysis.to_result(snapshot),
        }

    def units(self, layer: int | str | None = None, *, heads: bool = False) -> Result:
        """Return the neurons or `heads` of `layer`, or of the model if `layer` is "all".

        The top units are measured.
        """
        index = None if layer is None or layer == "all" else self._validate_layer(int(layer))
        return self._compute_result(UnitsAnalysis("heads" if heads else "neurons", index, whole_model=layer == "all"))

    def sweep(self, layer: int | None = None, *, patching: bool = False) -> Result:
        """Measure the effect of every unit of `layer`, by default the emergence layer."""
        return self._compute_result(SweepAnalysis(self._validate_layer(layer), patching))

    def findings(self) -> dict[str, str]:
        """Return the findings on the decision and its units, and of all other known results."""
        circuit = build_circuit_analysis(snapshot := self._compute_lenses(), None)
        for analysis in (DecisionAnalysis(), UnitsAnalysis(), *[circuit] * bool(circuit.nodes)):
            snapshot = self._run_analysis(analysis)
        analyses = select_analyses(snapshot.emergence_layer, FlipAnalysis(snapshot.current.flip), circuit)
        return dict(collect_findings(snapshot, analyses))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a session to `path`, with a step for each choice that led to this one."""
        return save_session(self._build_steps(), path, overwrite)

    def _apply_change(self, places: Iterable[str | Iterable[str]], change: Change) -> Self:
        scope = "decision" if change == Patch() else self._state.current.scope
        names = [name for group in places for name in to_text_tuple(group)]
        added = [Intervention(parse_target(name, scope), change) for name in names]
        return self._apply_action(interventions.add_interventions, added) if added else self

    def _repr_png_(self) -> bytes:
        return self.lens()._repr_png_()

    def __repr__(self) -> str:
        first, second = map(quote_text, self.options)
        active = escape_text(format_interventions(self._compute_snapshot().current.interventions)) or "no intervention"
        if prompts := self._state.current.contrast:
            active += f", {describe_contrast(prompts)}"
        snapshot = self._compute_snapshot(lambda s: (s.baseline_query, s.spaced_query))
        cautions = "".join(f". {escape_text(caution.rstrip('.'))}" for caution in list_warnings(snapshot))
        return f"<{first} against {second}: gap {format_signed(self.gap)}, {active}{cautions}>"
