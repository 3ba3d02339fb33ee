"""A circuit as a matplotlib figure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from explorer.core.circuit import MIN_DRAWN_SHARE
from explorer.core.targets import Node, Path, get_node_position
from explorer.figures.drawing import draw_result
from explorer.figures.result import Result
from explorer.formatting import escape_text, truncate_text

_STYLES: dict[bool, Any] = {True: ("#b2182b", "-", "carries the difference"), False: ("#2166ac", "--", "opposes it")}
_BOX = {"boxstyle": "round", "facecolor": "white", "edgecolor": "gray"}


def draw_circuit(
    curve: Result, nodes: Sequence[Node], shares: Mapping[Path, float], pieces: Sequence[str], axes: Axes | None
) -> Figure:
    if axes is None:
        figure = Figure(figsize=(11, 5.5), layout="constrained")
        axes, curve_axes = figure.subplots(1, 2, width_ratios=(2, 1))
        draw_result(curve, curve_axes)
        curve_axes.axvline(len(nodes), color="gray", linestyle=":")
        curve_axes.set(title="", xscale="symlog", xlabel="heads at tokens", xlim=(0, None))
        curve_axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set_title(curve.title, wrap=True)
    points = _position_nodes(axes, nodes, pieces)
    for path, share in shares.items():
        if abs(share) >= MIN_DRAWN_SHARE:
            colour, dashes, _ = _STYLES[share > 0]
            arrow = {"arrowstyle": "-|>", "color": colour, "linestyle": dashes, "alpha": 0.7}
            shape = {"linewidth": 0.4 + 8 * min(abs(share), 0.5), "shrinkA": 9, "shrinkB": 9}
            axes.annotate("", points[path.receiver], points[path.sender], arrowprops=arrow | shape)
    for node, (x, y) in points.items():
        name = f"H{node.unit.index}" if node else "gap"
        axes.text(x, y, name, ha="center", va="center", fontsize="small", bbox=_BOX)
    keys = [Line2D([], [], color=c, linestyle=s, label=label) for c, s, label in _STYLES.values()]
    axes.legend(handles=keys, loc="upper left", title="a measured path")
    return cast(Figure, axes.figure)


def _position_nodes(axes: Axes, nodes: Sequence[Node], pieces: Sequence[str]) -> dict[Node | None, tuple[float, float]]:
    """Return each node's coordinates, and set the ticks and limits of `axes`.

    Only layers and tokens that contain a node take up space.
    """
    layers = sorted({node.unit.layer for node in nodes})
    columns: dict[int, dict[int, list[Node | None]]] = defaultdict(lambda: defaultdict(list))
    columns[len(pieces) - 1][len(layers)].append(None)
    for node in nodes:
        columns[get_node_position(node, len(pieces))][layers.index(node.unit.layer)].append(node)
    points: dict[Node | None, tuple[float, float]] = {}
    ticks, left = {}, 0.0
    for token, rows in sorted(columns.items()):
        width = max(map(len, rows.values())) + 1
        middle, left = left + width / 2, left + width
        ticks[middle] = f"{token} {truncate_text(escape_text(pieces[token]), 12)}".replace("$", r"\$")
        for row, group in rows.items():
            points |= {node: (middle + index - (len(group) - 1) / 2, float(row)) for index, node in enumerate(group)}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_yticks(range(len(layers) + 1), [*map(str, layers), "OUT"])
    axes.set(xlabel="token", ylabel="layer", xlim=(0, left), ylim=(-0.6, len(layers) + 0.6))
    return points
