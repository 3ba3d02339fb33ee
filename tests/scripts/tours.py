"""Makes the bundled sessions from real runs: `make tours`. Every figure in a note is read live."""

import sys

from explorer import paths
from explorer.analysis.flip import FlipAnalysis, build_flip_query, describe_flip
from explorer.analysis.units import measurements
from explorer.analysis.why.analysis import describe_explanation, get_target
from explorer.analysis.why.queries import WhyQuery
from explorer.analysis.words.analysis import list_measured
from explorer.controller import jobs
from explorer.core.targets import parse_target
from explorer.core.units import KINDS
from explorer.formatting import format_probability, format_signed
from explorer.session.store import SessionWriter
from explorer.state import selection
from explorer.views import registry
from explorer.views.units import actions
from explorer.workspace import conversations, interventions
from explorer.workspace.causes import remove_cause
from explorer.workspace.conversations import get_rerun
from explorer.workspace.flips import start_flip_search
from explorer.workspace.records import ActionResult
from tests.scripts.gpt2_tour import build_names_tour
from tests.scripts.reasoning_tour import record_reasoning_tour
from tests.support.drivers import create_engine, start_exploration
from tests.support.tiny import DEFAULT


class Tour:
    def __init__(self, model, **arguments):
        self.steps = {}
        self.run = start_exploration(create_engine(model), self.steps.__setitem__, **arguments)
        self.do = self.run.run_action

    @property
    def snapshot(self):
        return self.run.live.snapshot

    def show_views(self, caption, views=(), **display):
        """One step that changes the display, and the views of some panes."""

        def update_display(snapshot):
            state = actions.sort_table(snapshot, caption, **display).state
            return ActionResult(state.update_display(views=state.display.views | dict(views)), caption)

        self.do(update_display)

    def format_figure(self, name, order):
        row = self.snapshot.layout.get_row(parse_target(name).unit)
        return format_signed(self.snapshot.table.get_column(order, slice(row, row + 1))[0], 3)

    def set_note(self, note):
        self.run.live.set_note(self.run.live.journal.number, note)

    def flip(self, patching):
        self.do(start_flip_search, build_flip_query(self.snapshot, patching, False))
        self.set_note(describe_flip(FlipAnalysis(self.snapshot.current.flip).get_flip(self.snapshot)))

    def save(self, name):
        path = paths.get_bundled_directory("sessions") / f"{name}.session"
        SessionWriter(path).create_file(self.steps)
        path.chmod(0o644)
        print(f"{path.name}: {len(self.steps)} steps, {path.stat().st_size / 1e6:.2f} MB")


def _add_cause_steps(tour):
    tour.do(registry.show_view, "conversation", "none")
    causes = tour.run.run_query(WhyQuery(get_target(tour.snapshot))).causes
    tour.set_note(f"Why? {' '.join(describe_explanation(tour.snapshot)[: len(causes)])}")
    gap = tour.do(remove_cause, causes[-1]).lens.gap
    tour.set_note(f"The example's call and result are taken out. The gap is now {format_signed(gap)}.")
    reply = get_rerun(tour.do(selection.rerun_and_follow)).messages[-1].content
    tour.set_note(f"The rule against arithmetic still stands, and the model writes: {reply}")
    tour.do(conversations.go_to_branch, 0)
    tour.set_note("Back in the original. How much does that rule matter?")
    tour.do(registry.show_view, "conversation", "words")
    effects = {part.text: effect for part, effect in reversed(list_measured(tour.snapshot))}
    rule = format_signed(effects["Never do arithmetic yourself."])
    tour.set_note(f"Removing it moves the gap by only {rule}. Now the same question about neurons.")


def build_calculator_tour():
    tour = Tour(DEFAULT, contrast=["What is the capital of France?"])
    lens = tour.snapshot.lens
    tour.set_note(
        "The agent reaches for its calculator with probability "
        f"{format_probability(lens.logprobs[-1, 0])}. "
        f"In the lens both options leap at layer {tour.snapshot.emergence_layer}. "
        "Press . to step on."
    )
    _add_cause_steps(tour)
    tour.show_views("layer 28, by direct push", {"conversation": "attention"}, layer=28, order="direct")
    tour.set_note(
        "L28.N2127 looks most responsible, "
        f"with a direct push of {tour.format_figure('L28.N2127', 'direct')}. "
        f"Yet zeroing it moves the gap by only {tour.format_figure('L28.N2127', 'effect')}."
    )
    tour.show_views("layer 28, by effect", order="effect")
    tour.set_note(
        f"L28.N759, fifth by direct push, moves it most: "
        f"{tour.format_figure('L28.N759', 'effect')}. "
        "Looking like the cause and being the cause differ."
    )
    tour.do(jobs.start_sweep, measurements.build_sweep_query(tour.snapshot, KINDS, 28, False), "L28")
    tour.set_note("Estimates can miss a unit, so every neuron of the layer is now measured.")
    tour.show_views("measured against direct", {"lens": "direct"})
    tour.set_note("A unit that acted only directly would lie on the line.")
    tour.show_views("layer 31", {"lens": "lens"}, layer=31)
    tour.set_note(
        f"Zeroing can mislead too. "
        f"Zeroing L31.N27 gives {tour.format_figure('L31.N27', 'effect')}, but it "
        "fires as hard for the capital of France: patching gives "
        f"{tour.format_figure('L31.N27', 'patched')}."
    )
    tour.flip(patching=False)
    reply = get_rerun(tour.do(selection.rerun_and_follow)).messages[-1].content
    tour.set_note(
        f"Rerun without those neurons, the model writes: {reply}. That shows that the choice "
        "needs them, not that they make it."
    )
    layer = tour.do(interventions.clear_interventions).contrast_stats.commitment
    tour.set_note("Back to the untouched model. Where is the choice really made?")
    views = {"lens": "patching", "units": "heads"}
    tour.show_views("the patching curve", views, layer=layer, order="patched")
    tour.set_note(f"Patching each layer from the other question shows that it is made by layer {layer}.")
    gap = tour.do(interventions.toggle_patch, parse_target("L19.H0")).lens.gap
    tour.set_note(
        "One head there, L19.H0, patched from that question, takes the gap to "
        f"{format_signed(gap)}. "
        "Press R to go on from here with the live model."
    )
    return tour


TOURS = {
    "calculator-tour": build_calculator_tour,
    "gpt2-names-tour": lambda: build_names_tour(Tour),
    "reasoning-tour": lambda: record_reasoning_tour(Tour),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TOURS:
        TOURS[name]().save(name)
