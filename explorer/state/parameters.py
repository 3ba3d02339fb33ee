"""The analyses with the parameters that the display selects."""

from explorer.analysis.base import Analysis, Finding
from explorer.analysis.decision import DecisionAnalysis
from explorer.analysis.flip import FlipAnalysis
from explorer.analysis.units.description import DescriptionAnalysis
from explorer.registry import collect_findings, select_analyses
from explorer.state.circuits import get_circuit_analysis
from explorer.state.listing import get_units_analysis
from explorer.state.traces import get_trace_analysis
from explorer.workspace.checks import get_check_analysis
from explorer.workspace.records import Display
from explorer.workspace.snapshot import Snapshot


def list_analyses(snapshot: Snapshot) -> list[Analysis]:
    return select_analyses(
        snapshot.layer,
        DecisionAnalysis(is_patching_shown(snapshot.display)),
        FlipAnalysis(snapshot.current.flip),
        DescriptionAnalysis(snapshot.display.described),
        get_circuit_analysis(snapshot),
        get_units_analysis(snapshot),
        get_trace_analysis(snapshot),
        get_check_analysis(snapshot),
    )


def list_findings(snapshot: Snapshot) -> list[Finding]:
    return collect_findings(snapshot, list_analyses(snapshot))


def is_patching_shown(display: Display) -> bool:
    return (
        display.views.get("lens", "").startswith(("patching", "map", "circuit"))
        or display.views.get("units") == "trace"
        or display.order == "patched"
    )
