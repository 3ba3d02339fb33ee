"""Pane 1: the conversation, tinted by attention, by gradient or by a unit's firing."""

import numpy as np
from rich.segment import Segment
from rich.style import Style

from explorer.analysis.attention.weights import get_attention_weights, mask_sink
from explorer.analysis.gradient import GradientAnalysis, get_gradient
from explorer.analysis.lens import TopTokens
from explorer.analysis.units.description import DescriptionAnalysis
from explorer.core.units import Unit, select_top_indices
from explorer.formatting import format_signed, quote_text
from explorer.state.tokens import get_selected_cell
from explorer.views.conversation.transcript import ConversationView, Tint, TintScale, make_level_tint, render_labelled
from explorer.views.rendering.lines import Line, to_heat_levels, to_signed_levels
from explorer.views.rendering.themes import Palette
from explorer.views.view import Frame
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

_TOP_TOKEN_COUNT = 8
_AGREEMENT_STYLE = Style(bold=True, underline=True)


def describe_unit(snapshot: Snapshot, unit: Unit) -> ActionResult:
    snapshot.layout.check_unit(unit)
    return ActionResult(
        snapshot.state.update_display(described=unit).set_view("conversation", "unit"), f"describe {unit}"
    )


class AttentionTint(ConversationView):
    name = "attention"
    tint_scale = TintScale("read less", "more", is_signed=False)

    def get_subtitle(self, snapshot: Snapshot) -> str:
        return f"read by L{snapshot.layer}.H{get_selected_cell(snapshot)[0]}"

    def build_tint(self, snapshot: Snapshot, palette: Palette) -> Tint:
        weights, head = (get_attention_weights(snapshot, snapshot.layer), get_selected_cell(snapshot)[0])
        if weights is None or head >= len(weights):
            return lambda _: None
        row = mask_sink(weights[head], snapshot.display.sink)
        levels = to_heat_levels(row, float(row.max())) - 1
        levels[levels == 0] = -1  # the faintest would colour nearly everything
        return make_level_tint(levels, palette.ramp_tints)


class GradientTint(ConversationView):
    name = "gradient"
    tint_scale = TintScale("lowers the gap", "raises it")
    always_reported = True

    def get_analysis(self, snapshot: Snapshot) -> GradientAnalysis:
        return GradientAnalysis(snapshot.layer)

    def get_subtitle(self, snapshot: Snapshot) -> str:
        return "gradient × input"

    def build_tint(self, snapshot: Snapshot, palette: Palette) -> Tint:
        tint = _build_signed_tint(snapshot, get_gradient(snapshot), palette)
        agreed = self.get_analysis(snapshot).find_agreed_tokens(snapshot)
        return lambda index: _AGREEMENT_STYLE + tint(index) if index in agreed else tint(index)

    def render_legend(self, snapshot: Snapshot, frame: Frame) -> list[Line] | None:
        gradient, agreed = (get_gradient(snapshot), self.get_analysis(snapshot).find_agreed_tokens(snapshot))
        if gradient is None:
            return None
        items = [
            [Segment(quote_text(snapshot.pieces[index], 12), _AGREEMENT_STYLE), Segment(" ")]
            for index in sorted(agreed)
        ]
        lines = [_render_top_tokens("largest", snapshot, gradient, frame)]
        return lines + [render_labelled("attention agrees on", items, frame)] * bool(items)


class ActivationTint(ConversationView):
    name = "unit"
    tint_scale = TintScale("negative", "positive")
    always_reported = True

    def is_available(self, snapshot: Snapshot) -> bool:
        return snapshot.display.described is not None

    def get_analysis(self, snapshot: Snapshot) -> DescriptionAnalysis:
        return DescriptionAnalysis(snapshot.display.described)

    def get_subtitle(self, snapshot: Snapshot) -> str:
        return f"{snapshot.display.described} fires"

    def build_tint(self, snapshot: Snapshot, palette: Palette) -> Tint:
        description = self.get_analysis(snapshot).get_description(snapshot)
        return _build_signed_tint(snapshot, description.firing if description else None, palette)

    def render_legend(self, snapshot: Snapshot, frame: Frame) -> list[Line] | None:
        description = self.get_analysis(snapshot).get_description(snapshot)
        return description and [
            _render_top_tokens("fires on", snapshot, description.firing, frame),
            _render_token_values("promotes", description.promotes, frame),
            _render_token_values("suppresses", description.suppresses, frame),
        ]


def _build_signed_tint(snapshot: Snapshot, values: np.ndarray | None, palette: Palette) -> Tint:
    if values is None:
        return lambda _: None
    peak = float(np.abs(mask_sink(values, snapshot.display.sink)).max())
    return make_level_tint(to_signed_levels(values, peak), palette.diverging_tints)


def _render_top_tokens(label: str, snapshot: Snapshot, values: np.ndarray, frame: Frame) -> Line:
    top = select_top_indices(np.abs(values), _TOP_TOKEN_COUNT).tolist()
    return _render_token_values(label, tuple((snapshot.pieces[index], float(values[index])) for index in top), frame)


def _render_token_values(label: str, tokens: TopTokens, frame: Frame) -> Line:
    items = [
        [Segment(quote_text(piece, 12)), Segment(f" {format_signed(value)} ", frame.palette.muted)]
        for piece, value in tokens
    ]
    return render_labelled(label, items, frame)
