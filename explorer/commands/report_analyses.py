"""The analyses that `report`'s flags select, each as a step of its session."""

from dataclasses import dataclass
from pathlib import Path

from explorer.analysis.driver import run_analysis
from explorer.analysis.flip import build_flip_query
from explorer.analysis.maps import cells as map_cells
from explorer.analysis.tracing import parse_endpoint
from explorer.analysis.units import measurements
from explorer.analysis.words import reasoning, removals
from explorer.commands.console import print_status
from explorer.commands.headless import HeadlessRunner
from explorer.controller import jobs
from explorer.core.units import KINDS, Unit
from explorer.formatting import format_duration
from explorer.state import circuits, selection, traces
from explorer.state.parameters import list_analyses
from explorer.views import registry
from explorer.views.conversation import tints
from explorer.views.units import actions
from explorer.workspace.flips import start_flip_search
from explorer.workspace.snapshot import Snapshot


@dataclass(frozen=True)
class ReportOptions:
    sweep: bool = False
    sweep_model: bool = False
    flip: bool = False
    flip_by_patching: bool = False
    describe: str | None = None
    words: bool = False
    readings: bool = False
    map: str | None = None
    trace: str | None = None
    circuit: bool = False
    save_vector: Path | None = None


def run_analyses(runner: HeadlessRunner, options: ReportOptions, described: Unit | None) -> Snapshot:
    runner.live.apply_action(registry.show_view, "conversation", "gradient")
    snapshot = runner.run_action(registry.show_view, "lens", "certainty")
    if described is not None:
        runner.run_action(tints.describe_unit, described)
    if options.sweep_model:
        runner.run_action(actions.sort_table, "list the whole model", whole_model=True)
    if options.sweep or options.sweep_model:
        layer = None if options.sweep_model else snapshot.layer
        query = measurements.build_sweep_query(snapshot, KINDS, layer, patching=False)
        runner.run_action(jobs.start_sweep, query, "the model" if layer is None else f"L{layer}")
    if options.words:
        shown = runner.run_action(registry.show_view, "conversation", "words")
        missing = removals.build_missing_query(shown, "word" if options.sweep else "sentence")
        if missing.listed:
            runner.run_action(jobs.start_sweep, missing, "the remaining parts")
        if reasoning.list_truncations(shown):
            runner.run_action(registry.show_view, "lens", "reasoning")
    if options.readings:
        shown = runner.run_action(registry.show_view, "attention", "readings")
        runner.run_action(jobs.start_sweep, *registry.get_active_view(shown, "attention").plan_sweep(shown))
    if options.trace is not None:
        view_name = registry.get_active_view(runner.live.snapshot, "units").name
        runner.run_action(traces.start_trace, parse_endpoint(options.trace), follow=False)
        runner.live.apply_action(registry.show_view, "units", view_name)
    if options.circuit:
        runner.run_action(circuits.find_circuit)
    if options.map is not None:
        _measure_map(runner, options.map.lower())
    for analysis in (a for a in list_analyses(runner.live.snapshot) if a.runs_in_report):
        run_analysis(analysis, runner.live.snapshot, runner.run_query)
    if snapshot.interventions:
        runner.run_action(selection.rerun_and_follow)
    runner.live.apply_action(registry.show_view, "conversation", "gradient")
    runner.live.apply_action(registry.show_view, "lens", "lens")
    snapshot = runner.run_action(actions.sort_table, "report", order="effect")
    if options.flip or options.flip_by_patching:
        # The report stays on the state that was asked for; the session goes on to the flip.
        search = build_flip_query(snapshot, options.flip_by_patching, heads=False)
        result = runner.run_action(start_flip_search, search).get_result(search)
        snapshot = snapshot.replace_fields(results=snapshot.results.replace_result(search, result))
    return snapshot


def _measure_map(runner: HeadlessRunner, name: str) -> None:
    kind = map_cells.parse_map_kind(name)
    query = map_cells.build_map_query(runner.live.snapshot, kind)
    for timing_query in filter(None, map_cells.list_timing_queries(runner.live.snapshot)):
        runner.run_query(timing_query)
    seconds = map_cells.estimate_map_seconds(runner.live.snapshot, kind) or 0
    if seconds > map_cells.AUTO_MEASURE_SECONDS:
        print_status(f"Measuring the map will take about {format_duration(seconds)}. Ctrl-C stops it.")
    runner.run_action(jobs.start_sweep, query, "the map")
    runner.run_action(registry.show_view, "lens", f"map {name}")
