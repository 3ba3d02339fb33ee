"""Text segments and the effects of removing them, as rows."""

from rich.segment import Segment

from explorer.agent.parsing.segments import TextSegment
from explorer.analysis.words import removals
from explorer.analysis.words.analysis import get_source
from explorer.formatting import escape_text
from explorer.views.rendering import effect_key
from explorer.views.rendering.lines import Line
from explorer.views.rendering.themes import Palette
from explorer.workspace.snapshot import Snapshot

_LARGE_WIDTH = 70


def format_heading(width: int) -> str:
    return f"    effect {'':6}{'tokens':<12}{'in':<9}text" if width >= _LARGE_WIDTH else "    effect text"


def render_row(snapshot: Snapshot, part: TextSegment, palette: Palette, width: int) -> Line:
    effect, struck = (removals.get_removal_effects(snapshot).get(part.tokens), removals.get_removed_spans(snapshot))
    is_off = any(p.first <= part.tokens.first and part.tokens.last <= p.last for p in struck)
    flips = "flips " * snapshot.would_flip(effect, is_off)
    line = [
        Segment("[x] " if is_off else "[ ] ", palette.warning if is_off else None),
        effect_key.render_effect(effect, palette),
        Segment(f" {flips:<{6 * (width >= _LARGE_WIDTH)}}", palette.error),
    ]
    if width >= _LARGE_WIDTH:
        line.append(Segment(f"{part.tokens!s:<12}{get_source(snapshot, part):<9}", palette.muted))
    return [*line, Segment(escape_text(part.text))]
