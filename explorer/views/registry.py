"""All views, and the queries and state updates that the active ones require."""

from collections.abc import Iterator
from typing import Any

from explorer.analysis.decision import DecisionAnalysis
from explorer.analysis.maps.cells import MAPS
from explorer.analysis.query import Query
from explorer.views.attention import heatmap, readers, readings
from explorer.views.conversation import tints, transcript, words
from explorer.views.experiments import check_screen, study_screen
from explorer.views.layers import certainty, circuit, lens, maps, reasoning, scatter
from explorer.views.units import actions, ranked, table, trace
from explorer.views.view import View
from explorer.workspace.interventions import resolve_pending
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

PANES = ("conversation", "lens", "attention", "units")

# Within a pane, the first is the default and `v` follows this order.
VIEWS: tuple[View, ...] = (
    tints.AttentionTint(),
    tints.GradientTint(),
    tints.ActivationTint(),
    transcript.ConversationView(),
    words.AblationList(),
    words.AblationTint(),
    lens.LensChart(),
    lens.PatchingCurve(),
    certainty.CertaintyChart(),
    scatter.ScatterChart("estimated"),
    scatter.ScatterChart("direct"),
    *map(maps.MapView, MAPS),
    circuit.CircuitGraph(),
    reasoning.ReasoningChart(),
    heatmap.AttentionView("overview"),
    heatmap.AttentionView("tokens"),
    heatmap.AttentionView("words"),
    readers.AttendingHeads(),
    readings.KnockoutView(),
    ranked.RankedTable("neurons"),
    ranked.RankedTable("heads"),
    ranked.RankedTable("sublayers"),
    table.InterventionTable(),
    table.ConsensusTable(),
    trace.PathsView(),
    study_screen.StudyScreen("heatmap"),
    study_screen.StudyScreen("plots"),
    check_screen.QuestionsView(),
    check_screen.BlameView(),
)


def list_views(snapshot: Snapshot, pane: str) -> list[View]:
    return [view for view in VIEWS if view.pane == pane and view.is_available(snapshot)]


def get_active_view(snapshot: Snapshot, pane: str) -> View:
    views, name = list_views(snapshot, pane), snapshot.display.views.get(pane)
    return next((view for view in views if view.name == name), views[0])


def show_view(snapshot: Snapshot, pane: str, name: str) -> ActionResult:
    return ActionResult(snapshot.state.set_view(pane, name), f"{pane}: {name}", f"view {pane}")


def cycle_view(snapshot: Snapshot, pane: str, by: int = 1) -> ActionResult:
    views = list_views(snapshot, pane)
    return show_view(snapshot, pane, views[(views.index(get_active_view(snapshot, pane)) + by) % len(views)].name)


def with_view(snapshot: Snapshot, view: View) -> Snapshot:
    """Return `snapshot` as it would be with `view` active."""
    return sync_snapshot(snapshot.replace_fields(state=snapshot.state.set_view(view.pane, view.name)))


def list_view_queries(snapshot: Snapshot) -> Iterator[Query[Any]]:
    """Return every query that the screen shows or waits for, cheapest first."""
    core = [
        snapshot.argument_query,
        snapshot.baseline_query,
        snapshot.lens_query,
        snapshot.spaced_query,
        snapshot.origin,
    ]
    more: list[Query[Any] | None] = []
    if snapshot.lens and snapshot.baseline:
        more += [query for pane in PANES for query in get_active_view(snapshot, pane).list_queries(snapshot)]
        more += DecisionAnalysis().list_queries(snapshot)
    return (query for query in (*core, *more) if query is not None)


def sync_decision(snapshot: Snapshot) -> Snapshot:
    """Reset the cursors for a new decision, and default the layer to the emergence layer."""
    state, decision = resolve_pending(snapshot), snapshot.decision
    if decision is not None and decision != state.cursor_decision:
        kept = {
            n: cursor
            for n, cursor in state.display.cursors.items()
            if n.startswith(("study", "check")) or not state.cursor_decision
        }
        state = state.update_display(cursors=kept).replace_fields(cursor_decision=decision)
    if state.display.layer is None and snapshot.baseline is not None:
        state = state.update_display(layer=snapshot.emergence_layer)
    return snapshot if state is snapshot.state else snapshot.replace_fields(state=state)


def sync_snapshot(snapshot: Snapshot) -> Snapshot:
    snapshot = sync_decision(snapshot)
    for pane in PANES:
        state = get_active_view(snapshot, pane).sync_state(snapshot)
        snapshot = snapshot if state is snapshot.state else snapshot.replace_fields(state=state)
    return snapshot


def restore_snapshot(snapshot: Snapshot) -> Snapshot:
    """Synchronize a loaded `snapshot`, keeping its saved cursors and leading table rows."""
    synced = sync_snapshot(snapshot)
    return synced.replace_fields(state=actions.restore_row_order(synced.state, snapshot.state.rows, snapshot.display))
