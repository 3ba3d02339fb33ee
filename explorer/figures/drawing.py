"""A result as a matplotlib figure."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from explorer.core.units import select_top_indices
from explorer.figures.result import Result
from explorer.formatting import escape_text, truncate_text

_MAX_BARS = 20
_MAX_TICKS = 40


def draw_result(result: Result, axes: Axes | None = None) -> Figure:
    axes = axes or Figure(figsize=(8, 4.8), layout="constrained").add_subplot()
    axes.set_title(_escape_label(result.title, 80))
    (name, rows), *others = result.axes.items()
    columns = list(others[0][1]) if others else [result.quantity]
    values = result.values.reshape(len(rows), len(columns))
    if result.shape in ("heat", "signed heat"):
        _draw_heatmap(axes, result, values)
    else:
        chosen = [columns.index(label) for label in result.drawn or columns]
        series = {_escape_label(columns[index]): values[:, index] for index in chosen}
        if result.shape == "bars":
            _draw_bars(axes, name, rows, series, result.quantity)
        else:
            _draw_lines(axes, name, rows, series, result.quantity, joined=result.shape == "lines")
    return cast(Figure, axes.figure)


def _draw_lines(
    axes: Axes, name: str, rows: Sequence[Any], series: dict[str, Any], quantity: str, joined: bool
) -> None:
    is_numbered = all(isinstance(row, int) for row in rows)
    handles = [
        axes.plot(rows if is_numbered else range(len(rows)), y, ".-" if joined else "o")[0] for y in series.values()
    ]
    if is_numbered:
        axes.locator_params("x", integer=True)
    else:
        _set_ticks(axes.xaxis, rows, np.arange(0, len(rows), len(rows) // _MAX_TICKS + 1), 90)
    axes.set(xlabel=name, ylabel=quantity)
    if len(series) > 1:
        axes.legend(handles, series)


def _draw_bars(axes: Axes, name: str, rows: Sequence[Any], series: dict[str, Any], quantity: str) -> None:
    """Draw the `_MAX_BARS` rows with the largest magnitude in any series."""
    sizes = np.fmax.reduce(np.abs(list(series.values())))
    top, height = select_top_indices(sizes, _MAX_BARS), 0.8 / len(series)
    offsets = (np.arange(len(series)) - (len(series) - 1) / 2) * height
    handles = [
        axes.barh(np.arange(len(top)) + offset, values[top], height)
        for offset, values in zip(offsets, series.values(), strict=True)
    ]
    _set_ticks(axes.yaxis, [rows[index] for index in top], np.arange(len(top)), 0)
    axes.axvline(0, color="black", linewidth=0.6)
    axes.invert_yaxis()
    axes.set(xlabel=quantity, ylabel=name if len(top) == len(rows) else f"{name}, largest {len(top)}")
    if len(series) > 1:
        axes.legend(handles, [name.replace("patch_", "patch, ") for name in series])


def _draw_heatmap(axes: Axes, result: Result, values: np.ndarray) -> None:
    sizes = np.abs(np.nan_to_num(values))
    limit, is_signed = float(sizes.max(initial=1e-12)), result.shape == "signed heat"
    has_sink = not is_signed and sizes[:, 1:].any() and sizes[:, 1:].max() < limit
    if has_sink:  # attention to the first token would leave all else dark
        limit = float(sizes[:, 1:].max())
    image = axes.imshow(
        values,
        cmap="RdBu_r" if is_signed else "viridis",
        vmin=-limit * is_signed,
        vmax=limit,
        aspect="auto",
        origin="lower" if next(iter(result.axes)) == "layer" else "upper",  # as on screen
        interpolation="nearest",
    )
    axes.figure.colorbar(image, ax=axes, label=result.quantity, extend="max" if has_sink else "neither")
    for dimension, (name, labels) in enumerate(result.axes.items()):
        axis = (axes.yaxis, axes.xaxis)[dimension]
        axis.set_label_text(name)
        _set_ticks(axis, labels, _select_ticks(sizes.max(axis=1 - dimension)), 90 * dimension)


def _select_ticks(sizes: np.ndarray) -> np.ndarray:
    """Return the indices of the largest `sizes`, spaced so that their labels are legible."""
    chosen: list[int] = []
    for index in select_top_indices(sizes, len(sizes)).tolist():
        if all(abs(index - other) > len(sizes) // (_MAX_TICKS + 10) for other in chosen):
            chosen.append(index)
    return np.sort(chosen)


def _set_ticks(axis: Axis, labels: Sequence[Any], indices: np.ndarray, rotation: int) -> None:
    axis.set_ticks(indices, [_escape_label(labels[index]) for index in indices], rotation=rotation, fontsize="small")


def _escape_label(label: object, width: int = 40) -> str:
    """Truncate `label` to `width`, and escape missing glyphs and `$`, which starts mathtext."""
    font, text = get_font(findfont(FontProperties())), truncate_text(escape_text(str(label)), width)
    characters = (c if font.get_char_index(ord(c)) else c.encode("unicode_escape").decode() for c in text)
    return "".join(characters).replace("$", r"\$")
