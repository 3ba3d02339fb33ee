"""Pane 2: the circuit as a graph, beside the curve of what it loses and keeps."""

from typing import ClassVar

import numpy as np
from rich.segment import Segment
from rich.style import Style

from explorer.analysis.base import RequiredQueries
from explorer.analysis.circuit.analysis import CircuitAnalysis
from explorer.analysis.circuit.queries import Circuit
from explorer.analysis.circuit.result import (
    describe_circuit,
    format_verdict,
    get_gap_pair,
    get_path_shares,
    is_same_choice,
)
from explorer.analysis.contrast import MISSING_CONTRAST
from explorer.core.circuit import MIN_DRAWN_SHARE, format_share
from explorer.core.targets import Node, get_node_position
from explorer.errors import require_value
from explorer.formatting import format_count, format_signed
from explorer.keys import insert_key_hints
from explorer.state import circuits, tokens
from explorer.views.layers import circuit_layout, circuit_text
from explorer.views.layers.charts import get_markers
from explorer.views.layers.circuit_layout import GUTTER, Graph
from explorer.views.rendering.lines import Line, choose_fitting, fit_height, get_page, join_columns, wrap_text
from explorer.views.rendering.plot import Axis, Chart, Plot, Series
from explorer.views.rendering.themes import Palette
from explorer.views.units.rows import get_marker
from explorer.views.view import Frame, RenderOutput, View
from explorer.workspace import interventions
from explorer.workspace.records import ActionResult, State
from explorer.workspace.snapshot import Snapshot

DETAIL_SIZE = (70, 14)  # from this size on, the curve and a node's paths are in sight

_CURVE_WIDTHS = (21, 48)
_CURVE_HEIGHT = 16
_LEGEND = "+ carries the difference up to ▶, − opposes it · (H0) left out · no MLP drawn"
_LINKED = Style(bold=True, underline=True)


class CircuitGraph(View):
    pane = "lens"
    name = "circuit"
    always_reported = True
    meaning = (
        "The heads, each at one token, that carry most of the difference between this decision and "
        "the contrast. Lost is the share of that difference which goes when they are patched; kept "
        "is the share which stays when every other head is. Both are measured, and the curve has "
        "them for more and fewer heads. 80% lost is necessary, and 80% kept is sufficient.\n\n"
        "Layers go up and tokens across. A sign on a wire is a measured path from that row to the "
        "heads at the wire's ▶: + carries the difference and − opposes it. Paths under 3% get no "
        "wire. The paths of the head under the cursor are listed below, and their ends underlined. "
        "A head in brackets is left out, and ↑ ↓ … mark more to scroll to.\n\n"
        "Enter drops a head or adds it, and / brings in any other. The circuit key keeps only the "
        "circuit and reruns the reply, or lets the other heads run again."
    )
    limit = (
        "It explains the difference from this contrast on this prompt, with the MLPs running "
        "freely. A study of pairs tells whether it holds on others."
    )
    keys = "select maximise circuit trace toggle patch jump undo view"
    labels: ClassVar = {"select": "add/drop", "circuit": "keep only", "view": "chart"}

    def is_available(self, snapshot: Snapshot) -> bool:
        return snapshot.display.views.get("lens") == self.name or circuits.has_nodes(snapshot)

    def get_title(self, snapshot: Snapshot) -> str:
        circuit = circuits.get_circuit(snapshot)
        name = "Circuit" if circuit and circuit.score.is_circuit else "Leading heads"
        return name + " · only these run" * circuits.is_isolated(snapshot)

    def get_analysis(self, snapshot: Snapshot) -> CircuitAnalysis:
        return circuits.get_circuit_analysis(snapshot)

    def list_queries(self, snapshot: Snapshot) -> RequiredQueries:
        nodes = filter(None, (circuits.get_selected_node(snapshot), *_list_nodes(snapshot)))
        yield from super().list_queries(snapshot)
        yield from self.get_analysis(snapshot).list_role_queries(snapshot, nodes)

    def sync_state(self, snapshot: Snapshot) -> State:
        return circuits.store_found_circuit(snapshot)

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        circuit, palette, node = (circuits.get_circuit(snapshot), frame.palette, circuits.get_selected_node(snapshot))
        if node is None:
            if circuit:
                return "No head differs from the contrast at any token."
            return "Finding the circuit…" if snapshot.contrast else insert_key_hints(MISSING_CONTRAST)
        graph, rows, columns = self._get_viewport(snapshot, frame)
        is_large, body = _is_large(frame), graph.render_lines(rows, columns, palette)
        if circuit and is_large and GUTTER + len(columns) + _CURVE_WIDTHS[0] < frame.width:
            body = _append_curve(body, circuit, palette, len(columns), frame.width, frame.height - 5)
        role = self.get_analysis(snapshot).get_role(snapshot, node)
        captions = (
            [Segment(f"{node} ", palette.accent), Segment(circuit_text.format_role(snapshot, role, *detail))]
            for detail in ((3, 3), (2, 3), (1, 3), (1, 2), (1, 1))
        )
        footer = [choose_fitting(frame.width, *captions)]
        if is_large:
            footer += [
                *circuit_text.render_neighbours(circuit, node, palette, frame.width),
                [Segment(_LEGEND, palette.muted)],
            ]
        header = _render_verdict(snapshot, circuit, frame)
        return [header, *fit_height(body, frame.height - 1 - len(footer)), *footer]

    def render_full(self, snapshot: Snapshot, palette: Palette, width: int) -> RenderOutput:
        circuit = circuits.get_circuit(snapshot)
        if circuit is None or not circuits.has_nodes(snapshot):
            return ""
        graph = _build_graph(snapshot, palette, None)
        columns = range(min(graph.width, width - GUTTER))
        lines = graph.render_lines(range(len(graph.layers)), columns, palette)
        if GUTTER + len(columns) + _CURVE_WIDTHS[0] < width:
            lines = _append_curve(lines, circuit, palette, len(columns), width, _CURVE_HEIGHT - 3)
        else:
            lines += _build_curve(circuit, palette, width).render_lines(width, _CURVE_HEIGHT)
        lines = [*wrap_text(describe_circuit(snapshot, circuit), width), [], *lines]
        lines += [*wrap_text(_LEGEND, width, palette.muted), []]
        for node in circuit.nodes:
            role = self.get_analysis(snapshot).get_role(snapshot, node)
            text = circuit_text.format_role(snapshot, role, 1 + (width > 100))
            lines.append([Segment(f"{node!s:<13}", palette.accent), Segment(text)])
        return lines

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        if (node := circuits.get_selected_node(snapshot)) is None:
            return None
        graph = _build_graph(snapshot, frame.palette, None)
        if down:
            row, column = graph.positions[node]
            return _select_nearest(snapshot, graph, row + down, column)
        order = sorted(graph.positions, key=graph.positions.__getitem__)
        return circuits.select_node(snapshot, order[max(0, min(order.index(node) + across, len(order) - 1))])

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        if circuits.get_selected_node(snapshot) is None:
            return None
        graph, rows, columns = self._get_viewport(snapshot, frame)
        return _select_nearest(snapshot, graph, rows.start + y - 2, columns.start + x - GUTTER - 1)

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult:
        return circuits.toggle_node(snapshot, self.get_target(snapshot, frame))

    def get_target(self, snapshot: Snapshot, frame: Frame) -> Node:
        node = require_value(circuits.get_selected_node(snapshot), "No circuit is found yet.")
        return tokens.get_cell_node(snapshot, node.unit, get_node_position(node, len(snapshot.pieces)))

    def _get_viewport(self, snapshot: Snapshot, frame: Frame) -> tuple[Graph, range, range]:
        node, is_large = require_value(circuits.get_selected_node(snapshot)), _is_large(frame)
        graph = _build_graph(snapshot, frame.palette, node, frame.focused)
        row, column = graph.positions[node]
        width = max(1, min(graph.width, frame.width - GUTTER))
        left = max(0, min(column - width // 2, graph.width - width)) * (column + len("(H00) ") > width)
        rows = get_page(row, frame.height - 3 - 3 * is_large, len(graph.layers))
        return graph, rows, range(left, left + width)


def _is_large(frame: Frame) -> bool:
    return frame.width >= DETAIL_SIZE[0] and frame.height >= DETAIL_SIZE[1]


def _list_nodes(snapshot: Snapshot) -> tuple[Node, ...]:
    return (*circuits.get_members(snapshot), *circuits.get_excluded_nodes(snapshot))


def _build_graph(snapshot: Snapshot, palette: Palette, cursor: Node | None, focused: bool = False) -> Graph:
    shares, members = (get_path_shares(circuits.get_circuit(snapshot)), circuits.get_members(snapshot))
    edges = ((p.sender, p.receiver) for p, share in shares.items() if abs(share) >= MIN_DRAWN_SHARE)
    linked = {end for ends in edges if cursor and cursor in ends for end in ends}
    labels = {}
    for node in _list_nodes(snapshot):
        active = interventions.find_intervention(snapshot, node)
        text = f"H{node.unit.index}" + f"[{get_marker(active)}]" * bool(active)
        style = palette.warning if active else Style.null() if node in members else palette.muted
        if node == cursor:
            style = palette.cursor if focused else palette.resting_cursor + palette.accent
        elif node in linked:
            style += _LINKED
        labels[node] = Segment(text if node in members else f"({text})", style)
    return circuit_layout.build_graph(labels, shares, snapshot.pieces, "gap", palette)


def _select_nearest(snapshot: Snapshot, graph: Graph, row: int, column: int) -> ActionResult:
    cells = graph.positions
    node = min(cells, key=lambda other: (abs(cells[other][0] - row), abs(cells[other][1] - column)))
    return circuits.select_node(snapshot, node)


def _render_verdict(snapshot: Snapshot, circuit: Circuit | None, frame: Frame) -> Line:
    palette, heads = frame.palette, format_count(len(circuits.get_members(snapshot)), "head")
    if circuit is None:
        status = "not recorded at this step" if snapshot.recorded else frame.failure or "measuring…"
        return wrap_text(
            f"{heads}: {status if snapshot.contrast else insert_key_hints(MISSING_CONTRAST)}", 10**4, palette.muted
        )[0]
    point = circuit.score
    verdict, gaps = (format_verdict(snapshot, circuit), get_gap_pair(snapshot, circuit))
    is_sound = point.is_circuit and not is_same_choice(snapshot, circuit)
    word = Segment(verdict, palette.accent if is_sound else palette.warning)
    span = f" of {format_signed(gaps[0])} to {format_signed(gaps[1])}" if gaps else ""
    lost, kept = format_share(point.lost), format_share(point.kept)
    return choose_fitting(
        frame.width,
        [Segment(f"{heads} lose {lost} and keep {kept}{span}: ", palette.strong), word],
        [Segment(f"{heads} lose {lost} and keep {kept}{span}", palette.strong)],
        [Segment(f"{heads} lose {lost} and keep {kept}", palette.strong)],
    )


def _append_curve(
    graph: list[Line], circuit: Circuit, palette: Palette, used: int, width: int, height: int
) -> list[Line]:
    curve_width, height = (min(_CURVE_WIDTHS[1], width - GUTTER - used - 1), min(height, _CURVE_HEIGHT))
    curve = _build_curve(circuit, palette, curve_width).render_lines(curve_width, height)
    return join_columns(graph, curve, min(width - curve_width, GUTTER + used + 4))


def _build_curve(circuit: Circuit, palette: Palette, width: int) -> Chart:
    """Return the chart of lost and kept shares by circuit size, on a logarithmic x axis."""
    sizes = [point.size for point in circuit.curve]
    x = tuple(np.log1p(sizes).tolist())
    series, legend = [], []
    for name, marker, style in zip(("lost", "kept"), get_markers(palette), palette.options, strict=True):
        series.append(Series(x, tuple(100 * getattr(p, name) for p in circuit.curve), style, marker))
        legend.append(Segment(f"{'━' if palette.colour else marker} {name} % ", style))
    ticks = sorted({0, len(circuit.nodes), sizes[-1], *[2] * (len(circuit.nodes) > 8)})
    x_axis = Axis(0, max(1, x[-1]), tuple((float(np.log1p(size)), str(size)) for size in ticks))
    y_axis = Axis.from_values([0, 100, *(value for trace in series for value in trace.y)], 4)
    rule = ((float(np.log1p(len(circuit.nodes))), palette.accent),)
    plot = Plot(tuple(series), x_axis, y_axis, palette.muted, verticals=rule)
    return Chart(legend, plot, [Segment("heads at tokens".center(width), palette.muted)])
