"""The bars around the panes: the header with the status, the timeline and the footer."""

from bisect import bisect_left
from itertools import chain

from rich.segment import Segment

from explorer.controller.replay import Replay
from explorer.formatting import escape_text, truncate_text
from explorer.keys import ACTIONS, get_key
from explorer.tui.stage import UiContext
from explorer.views import headline, summary
from explorer.views.rendering.lines import Line, fit_height, get_width, justify_line, wrap_text
from explorer.views.rendering.themes import Palette
from explorer.views.view import View

_REPLAY_KEYS = "previous_step next_step play go_live previous_layer next_layer view sort findings seek"
_CAUTION_LINES = 3
_MESSAGE_LINES = 8
_ONE_LINE_SUMMARY_WIDTH = 150  # cells, from which the summary takes one line


def draw_header(stage: UiContext, width: int) -> list[Line]:
    snapshot, palette = stage.snapshot, stage.palette
    top, below, place = headline.render_header(snapshot, palette, width, stage.early_gap)
    status = [
        Segment(f" NOT SAVED: press {get_key('save')} ", palette.error + palette.cursor)
    ] * stage.unsaved + _draw_status(stage)
    if model := snapshot.model:
        name = truncate_text(escape_text(model.name.rpartition("/")[2]), 32)
        model_label = [Segment(f"  {name} · {escape_text(model.device)}", palette.muted)]
        top = justify_line(top, model_label, width) if get_width(top + model_label) <= width else top
        weights = escape_text(model.precision) + " weights" * (model.precision != "float32")
        weights += " · slower path" * (not model.is_incremental)
        status = [Segment(f" {weights} ·", palette.muted), *status]
    cautions = " ".join(headline.list_warnings(snapshot))
    caution_lines = wrap_text(cautions, width, palette.warning) if cautions else []
    if len(caution_lines) > _CAUTION_LINES:
        last = justify_line(
            caution_lines[_CAUTION_LINES - 1], [Segment(f" {get_key('findings')} shows all", palette.muted)], width
        )
        caution_lines[_CAUTION_LINES - 1 :] = [last]
    return [top, justify_line(below, status, width), place, *caution_lines, *_draw_message(stage, width)]


def _draw_message(stage: UiContext, width: int) -> list[Line]:
    """Return the lines of the current message, or else of the findings summary.

    Their count is fixed, so that the panes do not move, unless a message is longer.
    """
    snapshot, palette, height = (stage.snapshot, stage.palette, 1 if width >= _ONE_LINE_SUMMARY_WIDTH else 2)
    if stage.message:
        text, severity = stage.message
        style = {"error": palette.error, "warning": palette.warning}.get(severity, palette.accent)
        lines = wrap_text(text, width, style)[:_MESSAGE_LINES]
        return fit_height(lines, max(height, len(lines)))
    # A quotation shrinks first, then the hint goes, and no sentence is left half said.
    hint, quote_widths = summary.get_hint(snapshot), (80, 60, 48, 36, 24)
    choices = chain(
        ([*summary.build_summary(snapshot, quote_width), hint] for quote_width in quote_widths),
        (summary.build_summary(snapshot, quote_width) for quote_width in (*quote_widths, 12)),
        [summary.build_summary(snapshot)[:1]],
    )
    layouts = (wrap_text(" ".join(sentences), width) for sentences in choices)
    return fit_height(next((lines for lines in layouts if len(lines) <= height), []), height)


def _draw_status(stage: UiContext) -> Line:
    source, palette = stage.source, stage.palette
    if isinstance(source, Replay):
        return [Segment(" replay", palette.accent)]
    if source.requests is None:
        return [Segment(f" worker stopped: {get_key('go_live')} restarts it", palette.error)]
    activity = source.requests.describe_activity()
    activity = activity or f"stopped: {get_key('go_live')} continues" * source.is_stopped
    return [Segment(f" {activity or 'ready'}", palette.accent if activity else palette.muted)]


def draw_timeline(replay: Replay, palette: Palette, width: int, height: int) -> list[Line]:
    length, current, noted_steps = replay.session.length, replay.number, replay.noted
    label = f"{'▶' if replay.playing else '‖'} {current + 1}/{length} "
    marks = max(1, min(length, width // 4))
    track = [Segment(label, palette.accent)]
    for mark in range(marks):
        first, stop = mark * length // marks, (mark + 1) * length // marks
        has_note = bisect_left(noted_steps, first) < bisect_left(noted_steps, stop)
        glyph = "◉" if first <= current < stop else "•" if has_note else "·"
        track.append(Segment(glyph, palette.accent if first <= current else palette.muted))
    note = wrap_text(replay.step.note, width, palette.warning)
    if len(note) >= height:
        note[height - 2] = justify_line(
            note[height - 2], [Segment(f" {get_key('findings')} shows all", palette.muted)], width
        )
    return [[*track, Segment(f" {escape_text(replay.step.action)}")], *note]


def draw_footer(stage: UiContext, view: View, width: int) -> list[Line]:
    keymap, palette = stage.keymap, stage.palette
    replaying = isinstance(stage.source, Replay) and view.pane not in ("study", "check")
    offered, labels = (_REPLAY_KEYS, {}) if replaying else (view.keys, view.labels)

    def build_hints(names: list[str]) -> list[Line]:
        keys: dict[str, list[str]] = {}  # actions with one label, such as the layer keys, share it
        for name in names:
            if bound_keys := keymap.get_keys(name):
                keys.setdefault(labels.get(name, ACTIONS[name].short), []).append(bound_keys[0])
        return [
            [Segment(" ".join(k), palette.accent), Segment(f" {label}  ", palette.muted)] for label, k in keys.items()
        ]

    fixed_hints = [part for hint in build_hints(["help", "quit"]) for part in hint]
    line: Line = []
    for hint in build_hints(offered.split()):
        if get_width(line + hint + fixed_hints) <= width + 2:
            line += hint
    return [Segment.adjust_line_length(line + fixed_hints, width)]
