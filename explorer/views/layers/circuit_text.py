"""The captions of a circuit's node: its role, and its senders and receivers."""

from rich.segment import Segment

from explorer.analysis.circuit.queries import Circuit
from explorer.analysis.circuit.result import get_path_shares
from explorer.analysis.circuit.roles import HeadRole
from explorer.analysis.tracing import format_endpoint
from explorer.core.targets import Node
from explorer.formatting import quote_text
from explorer.views.layers.circuit_layout import get_sign_marker
from explorer.views.rendering.lines import Line, join_fitting
from explorer.views.rendering.themes import Palette
from explorer.workspace.snapshot import Snapshot

_MIN_LISTED_SHARE = 0.005


def format_role(snapshot: Snapshot, role: HeadRole | None, limit: int, clauses: int = 3) -> str:
    if role is None:
        return ""
    reads = [entry for entry in role.reads if entry[1] >= 0.1][:limit] or role.reads[:1]
    read = " ".join(f"{quote_text(snapshot.pieces[index], 10)}@{index} {x:.0%}" for index, x in reads)
    sides = (("promotes", role.promotes), ("suppresses", role.suppresses))
    pushes = (
        f"{verb} {' '.join(quote_text(piece, 10) for piece, _ in tokens[:limit])}"
        for verb, tokens in sorted(filter(lambda e: e[1], sides), key=lambda e: -abs(e[1][0][1]))
    )
    return " · ".join([f"reads {read}", *pushes][:clauses])


def render_neighbours(circuit: Circuit | None, node: Node, palette: Palette, width: int) -> list[Line]:
    """Return one line with the senders of `node` and one with its receivers."""
    lines = [[[Segment(word, palette.muted)]] for word in ("from", "to  ")]
    for path, share in get_path_shares(circuit).items():
        if node in (path.sender, path.receiver) and abs(share) >= _MIN_LISTED_SHARE:
            sends, (mark, style) = node == path.sender, get_sign_marker(share, palette)
            name = format_endpoint(path.receiver if sends else path.sender)
            item = [Segment(f" {name} "), Segment(f"{mark}{abs(share):.0%} ", style)]
            lines[sends].append(item)
    placeholder = " no node" if circuit and circuit.paths is not None else " …"
    none = [[Segment(placeholder, palette.muted)]]
    return [join_fitting(items + none * (len(items) == 1), width) for items in lines]
