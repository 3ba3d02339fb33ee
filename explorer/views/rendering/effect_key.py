"""Effects as signed numbers, and the legend of their colours."""

from collections.abc import Sequence

from rich.segment import Segment
from rich.style import Style

from explorer.analysis.verdict import format_option_name
from explorer.errors import require_value
from explorer.formatting import format_compact, format_signed
from explorer.views.rendering.lines import SIGNED_STEPS, Line, choose_fitting
from explorer.views.rendering.themes import Palette
from explorer.workspace.snapshot import Snapshot


def render_legend(
    snapshot: Snapshot, peak: float, samples: Sequence[tuple[str, Style]], palette: Palette, width: int
) -> Line:
    """Return each level's sample and threshold, between the options that they favour."""
    sizes = (SIGNED_STEPS * peak).tolist()
    steps = [*(-size for size in reversed(sizes)), *sizes]

    def render_levels(levels: Sequence[int], limit: int, word: str = "") -> Line:
        first, second = (format_option_name(option, limit) for option in require_value(snapshot.decision).options)
        cells = (
            (
                Segment(samples[n][0] + format_signed(steps[n], 1 + (peak < 2) + (peak < 0.2)), samples[n][1]),
                Segment(" "),
            )
            for n in levels
        )
        return [
            Segment(f"{word}{second} ◂", palette.options[1]),
            *[part for cell in cells for part in cell][:-1],
            Segment(f"▸ {word}{first}", palette.options[0]),
        ]

    all_levels = range(len(steps))
    choices = (render_levels(levels, 20) for levels in (all_levels, (0, 2, 3, 5), (0, 5)))
    truncated = (render_levels((0, 5), limit) for limit in (12, 9, 6))
    return choose_fitting(width, render_levels(all_levels, 20, "toward "), *choices, *truncated)


def render_effect(effect: float | None, palette: Palette) -> Segment:
    if effect is None:
        return Segment(f"{'…':>6}", palette.muted)
    text = format_signed(effect) if abs(effect) < 99 else format_compact(effect)
    return Segment(f"{text:>6}", palette.options[effect < 0])
