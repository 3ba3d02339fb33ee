"""A circuit as a graph, with layers up and tokens across.

Each layer and token that receives has a wire, which ends in ▶. A sign on a wire marks a row that
sends along it, and a dotted line leads there from an earlier token. Where several paths join two
such cells, the sign is the strongest's.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from explorer.core.circuit import MIN_DRAWN_SHARE
from explorer.core.targets import Node, Path, get_node_position
from explorer.formatting import escape_text, truncate_text
from explorer.views.rendering.lines import Line
from explorer.views.rendering.themes import Palette

GUTTER = 4

Cell = tuple[int, int]  # a layer and a token; the logits lie above every layer

_OUTPUT_LAYER = 10**6


@dataclass
class Graph:
    layers: list[int]  # of each row
    marks: dict[tuple[int, int], Segment] = field(default_factory=dict)  # by row and column
    headings: dict[int, str] = field(default_factory=dict)
    positions: dict[Node, tuple[int, int]] = field(default_factory=dict)
    width: int = 0

    def write_text(self, row: int, column: int, text: str, style: Style | None) -> None:
        for x, character in enumerate(text, column):
            self.marks[row, x] = Segment(character, style)

    def render_lines(self, rows: range, columns: range, palette: Palette) -> list[Line]:
        heading = " " * GUTTER
        for x, text in self.headings.items():
            if x + cell_len(text) > columns.start and x < columns.stop:
                heading += " " * max(0, GUTTER + x - columns.start - cell_len(heading)) + f"{text} "
        lines, blank = [[Segment(heading.rstrip())]], Segment(" ")
        for row in rows:
            name = "OUT" if self.layers[row] == _OUTPUT_LAYER else f"L{self.layers[row]}"
            name += "↑" * (row == rows[0] > 0) + "↓" * (row == rows[-1] < len(self.layers) - 1)
            marks = [self.marks.get((row, x), blank) for x in columns]
            beyond = [x for y, x in self.marks if y == row and x not in columns]
            if beyond and max(beyond) >= columns.stop:
                marks[-1] = Segment("…", palette.muted)
            if beyond and min(beyond) < columns.start:
                marks[0] = Segment("…", palette.muted)
            lines.append([Segment(f"{name:<{GUTTER}}", palette.muted), *Segment.simplify(marks)])
        return lines


def build_graph(
    labels: Mapping[Node, Segment], shares: Mapping[Path, float], pieces: Sequence[str], output: str, palette: Palette
) -> Graph:
    """Lay out the nodes in `labels` and their paths. `shares` must be strongest first."""

    def get_cell(node: Node | None) -> Cell:
        return (node.unit.layer, get_node_position(node, len(pieces))) if node else (_OUTPUT_LAYER, len(pieces) - 1)

    cells: dict[Cell, list[Node]] = defaultdict(list, {get_cell(None): []})
    for node in labels:
        cells[get_cell(node)].append(node)
    wires: dict[Cell, dict[Cell, float]] = defaultdict(dict)  # by receiver, then by sender
    for path, share in shares.items():
        if abs(share) >= MIN_DRAWN_SHARE:
            wires[get_cell(path.receiver)].setdefault(get_cell(path.sender), share)
    graph = Graph(sorted({layer for layer, _ in cells}, reverse=True))
    ends: dict[Cell, int] = {}  # the column after each cell's heads
    for token in sorted({token for _, token in cells}):
        token_cells = sorted((key for key in cells if key[1] == token), reverse=True)
        lanes = _assign_wire_columns([key for key in token_cells if key in wires], wires, graph.width)
        left = max(lanes.values(), default=graph.width - 3) + 3
        for current in token_cells:
            row, column = graph.layers.index(current[0]), left
            for node in cells[current]:
                graph.positions[node] = row, column
                graph.write_text(row, column, labels[node].text, labels[node].style)
                column += len(labels[node].text) + 1
            ends[current] = column
        for receiver, lane in lanes.items():
            _draw_wire(graph, receiver, wires[receiver], lane, left, ends, palette)
        graph.headings[left] = f"@{token} {truncate_text(escape_text(pieces[token]).strip(), 8)}"
        graph.width = max(left + cell_len(graph.headings[left]) + 1, *(ends[key] for key in token_cells))
    graph.write_text(0, left, output, palette.strong)
    graph.width = max(graph.width, left + len(output))
    return graph


def _assign_wire_columns(
    receivers: list[Cell], wires: Mapping[Cell, Mapping[Cell, float]], left: int
) -> dict[Cell, int]:
    """Return the column of each receiver's wire, from the top down.

    A wire lies to the right of all wires that pass its arrow, so that none crosses the arrow.
    """
    lanes: dict[Cell, int] = {}
    for receiver in receivers:
        passing = (lane for other, lane in lanes.items() if min(wires[other])[0] <= receiver[0])
        lanes[receiver] = max(passing, default=left - 2) + 2
    return lanes


def _draw_wire(
    graph: Graph,
    receiver: Cell,
    senders: Mapping[Cell, float],
    lane: int,
    left: int,
    ends: Mapping[Cell, int],
    palette: Palette,
) -> None:
    top = graph.layers.index(receiver[0])
    graph.write_text(top, lane, "╭" + "─" * (left - lane - 3) + "▶", palette.muted)
    for row in range(top + 1, graph.layers.index(min(senders)[0]) + 1):
        graph.write_text(row, lane, "│", palette.muted)
    for sender, share in reversed(list(senders.items())):  # the strongest is written last
        row = graph.layers.index(sender[0])
        graph.write_text(row, lane, *get_sign_marker(share, palette))
        for column in range(ends[sender], lane) if sender[1] != receiver[1] else ():
            graph.marks.setdefault((row, column), Segment("┄", palette.muted))


def get_sign_marker(share: float, palette: Palette) -> tuple[str, Style]:
    return ("+", palette.diverging[-1]) if share > 0 else ("−", palette.diverging[0])
