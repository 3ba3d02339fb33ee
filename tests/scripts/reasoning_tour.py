"""The bundled SmolLM3-3B tour, from a real run. Every figure in a note is read live."""

import numpy as np

from explorer.analysis.units import measurements
from explorer.analysis.words import reasoning
from explorer.controller import jobs
from explorer.core.targets import Node
from explorer.core.units import KINDS, Kind
from explorer.formatting import format_probability, format_signed
from explorer.views import registry
from explorer.workspace import interventions
from tests.support.tiny import REASONING


def record_reasoning_tour(create_tour):
    """`create_tour` makes a tour from a model and the explorer's arguments."""
    contrast = ["What is the capital of France?"]
    tour = create_tour(REASONING, scenario="calculator-plain", contrast=contrast)
    lens, layer = tour.snapshot.lens, tour.snapshot.emergence_layer
    before, after = (format_probability(lens.blocks[layer_index, 0]) for layer_index in (layer - 1, layer))
    tour.set_note(
        "SmolLM3-3B thinks about 12 + 7, then calls its calculator: a gap of "
        f"{format_signed(lens.gap)}. "
        f"At layer {layer} the call goes from {before} to {after}. Press . to step on."
    )
    record_thought(tour)
    record_neurons(tour)
    return tour


def record_thought(tour):
    gaps = reasoning.get_truncation_gaps(tour.do(registry.show_view, "lens", "reasoning"))
    settled = reasoning.find_commitment_index(gaps)
    verdict = f"from sentence {settled} on" if settled else "before it has thought anything"
    tour.set_note(
        f"The thought is closed after each of its {len(gaps) - 1} sentences. The gap runs from "
        f"{format_signed(min(gaps))} to {format_signed(max(gaps))}, and the choice is settled "
        f"{verdict}."
    )


def record_neurons(tour):
    layer, layout = tour.snapshot.emergence_layer, tour.snapshot.layout
    rows = layout.get_rows([Kind.NEURON], layer)

    def find_leader(column):
        values = tour.snapshot.table.get_column(column, rows)
        return layout.get_unit(int(rows[np.abs(values).argmax()]))

    tour.show_views(f"layer {layer}, by direct push", {"lens": "lens"}, order="direct")
    loudest = find_leader("direct")
    tour.set_note(
        f"Of the {len(rows):,} neurons of layer {layer}, {loudest} has the largest direct push: "
        f"{tour.format_figure(str(loudest), 'direct')}. Is it the one that matters?"
    )
    tour.do(jobs.start_sweep, measurements.build_sweep_query(tour.snapshot, KINDS, layer, False), f"L{layer}")
    tour.set_note("Only an intervention tells, so the model is run without each of them.")
    tour.show_views(f"layer {layer}, by effect", order="effect")
    strongest, effects = (find_leader("effect"), np.abs(tour.snapshot.table.get_column("effect", rows)))
    rank = int((effects > effects[rows == layout.get_row(loudest)]).sum()) + 1
    own = f"zeroing {loudest} moves the gap by {tour.format_figure(str(loudest), 'effect')}"
    tour.set_note(
        f"Here it is: {own}, more than any other neuron of the layer."
        if strongest == loudest
        else f"It is not: {own}, which ranks number {rank}. Zeroing {strongest}, whose push is "
        f"{tour.format_figure(str(strongest), 'direct')}, moves it by "
        f"{tour.format_figure(str(strongest), 'effect')}."
    )
    snapshot = tour.do(interventions.toggle_ablation, Node(strongest))
    outcome = "flips" if snapshot.flipped else "stands"
    tour.set_note(
        f"space switches {strongest} off. The gap goes from {format_signed(snapshot.baseline.gap)} "
        "to "
        f"{format_signed(snapshot.lens.gap)}, and the decision {outcome}. Press R to go on live."
    )
