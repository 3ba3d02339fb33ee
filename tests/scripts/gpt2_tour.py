"""The bundled GPT-2 tour, from a real run. Every figure in a note is read live."""

from explorer.analysis.circuit.analysis import CircuitAnalysis
from explorer.analysis.maps import cells as map_cells
from explorer.core.circuit import format_share
from explorer.core.targets import parse_target
from explorer.core.units import Kind
from explorer.formatting import format_signed
from explorer.state import circuits, traces
from explorer.views import registry
from explorer.workspace import interventions
from explorer.workspace.records import ActionResult
from tests.support.drivers import NAMES
from tests.support.tiny import GPT2

_FORM = "<|endoftext|>When John and Mary went to the shops, {} gave the bag to"


def build_names_tour(begin):
    """`begin` makes a tour from a model and the explorer's arguments."""
    tour = begin(GPT2, text=_FORM.format("John"), options=NAMES, contrast=[_FORM.format("Mary")])
    tour.set_note(
        f"GPT-2 prefers Mary to John by a gap of {format_signed(tour.snapshot.lens.gap)}. "
        "The contrast is the same sentence with Mary giving the bag. Press . to step on."
    )
    _add_name_mover_steps(tour)
    _add_map_steps(tour)
    _add_path_steps(tour)
    _add_circuit_steps(tour)
    return tour


def _add_name_mover_steps(tour):
    tour.show_views("all heads, by direct push", {"units": "heads"}, whole_model=True, order="direct")
    tour.set_note(
        f"L9.H9 reads the right name and copies it: a direct push of {tour.format_figure('L9.H9', 'direct')}."
    )
    tour.do(interventions.toggle_ablation, parse_target("L9.H9"))
    tour.set_note(
        f"Yet zeroing it moves the gap by only {tour.format_figure('L9.H9', 'effect')}: "
        "later heads make up for it. And how does it know which name is right?"
    )
    tour.do(interventions.clear_interventions)
    tour.set_note("Back to the untouched model, to follow the repeated name through it.")


def _add_map_steps(tour):
    tour.do(registry.show_view, "lens", "map resid")
    cells = map_cells.get_map_cells(tour.snapshot, Kind.RESID).measured
    last = int((abs(cells[:, 10]) > abs(cells[:, -1])).nonzero()[0][-1])
    tour.set_note(
        f"The map patches each layer at each token. The difference sits on the second John up to "
        f"layer {last}, and then moves to the decision."
    )


def _add_path_steps(tour):
    def describe_senders(count):
        links = traces.get_trace_analysis(tour.snapshot).get_links(tour.snapshot).senders[:count]
        return " and ".join(f"{link.path.sender} ({format_signed(link.measured)})" for link in links)

    tour.do(traces.start_trace, parse_target("L9.H9"))
    tour.set_note(f"X traces a unit. Patching one path at a time, L9.H9 hears most from {describe_senders(2)}.")
    first = traces.get_trace_analysis(tour.snapshot).get_links(tour.snapshot).senders[0].path.sender
    tour.do(traces.set_trace_history, [*traces.get_trace_history(tour.snapshot), first])
    tour.set_note(f"Enter walks on. {first} hears most from {describe_senders(1)}: a head at the repeated name.")


def _add_circuit_steps(tour):
    def select_named_node(snapshot, name):
        return ActionResult(circuits.select_node(snapshot, parse_target(name)).state, f"go to {name}")

    tour.do(circuits.find_circuit)
    own = circuits.get_circuit(tour.snapshot).score
    tour.set_note(
        f"* finds the circuit (2 z enlarges it). Patching its {own.size} heads loses "
        f"{format_share(own.lost)} of the difference; patching all others keeps "
        f"{format_share(own.kept)}."
    )
    tour.do(select_named_node, "L5.H5@10")
    role = CircuitAnalysis().get_role(tour.snapshot, parse_target("L5.H5@10"))
    tour.set_note(
        f"At the second John, L5.H5 gives {role.reads[0][1]:.0%} of its attention to token "
        f"{role.reads[0][0]}, which followed the first. So it marks the name as a repeat."
    )
    tour.do(circuits.toggle_isolation)
    tour.set_note(
        f"With only the circuit running, the gap is still {format_signed(tour.snapshot.lens.gap)}. "
        "Press R to "
        "go on from here with the live model."
    )
