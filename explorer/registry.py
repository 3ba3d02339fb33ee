"""All analyses. Sessions, `report`, the exports and the findings are derived from this list."""

from collections.abc import Iterable

from explorer.analysis.attention.knockouts import KnockoutAnalysis
from explorer.analysis.attention.weights import AttentionAnalysis
from explorer.analysis.base import Analysis, Finding
from explorer.analysis.certainty import CertaintyAnalysis
from explorer.analysis.circuit.analysis import CircuitAnalysis
from explorer.analysis.contrast import PatchingAnalysis
from explorer.analysis.decision import DecisionAnalysis
from explorer.analysis.flip import FlipAnalysis
from explorer.analysis.gradient import GradientAnalysis
from explorer.analysis.lens import LensAnalysis
from explorer.analysis.maps.analysis import MapAnalysis
from explorer.analysis.subject import Subject
from explorer.analysis.tracing import TraceAnalysis
from explorer.analysis.units.analysis import UnitsAnalysis
from explorer.analysis.units.description import DescriptionAnalysis
from explorer.analysis.why.analysis import WhyAnalysis
from explorer.analysis.words.analysis import WordsAnalysis
from explorer.analysis.words.reasoning import ReasoningAnalysis
from explorer.experiments.check.analysis import CheckAnalysis, TryoutAnalysis
from explorer.experiments.study.summary import StudyAnalysis

# Each with its default parameters, in the order of the findings.
ANALYSES: tuple[Analysis, ...] = (
    DecisionAnalysis(),
    WhyAnalysis(),
    FlipAnalysis(),
    TryoutAnalysis(),
    GradientAnalysis(),
    DescriptionAnalysis(),
    WordsAnalysis(),
    LensAnalysis(),
    PatchingAnalysis(),
    CertaintyAnalysis(),
    MapAnalysis(),
    CircuitAnalysis(),
    ReasoningAnalysis(),
    AttentionAnalysis(),
    KnockoutAnalysis(),
    UnitsAnalysis(),
    TraceAnalysis(),
    StudyAnalysis(),
    CheckAnalysis(),
)

QUERY_TYPES = {name: query_type for analysis in ANALYSES for name, query_type in analysis.query_types.items()}
QUERY_NAMES = {query_type: name for name, query_type in QUERY_TYPES.items()}


def select_analyses(layer: int, *overrides: Analysis) -> list[Analysis]:
    """Return `ANALYSES` at `layer`, with each of `overrides` in place of the one of its type."""
    defaults = (a.replace_fields(layer=layer) if hasattr(a, "layer") else a for a in ANALYSES)
    by_type = {type(analysis): analysis for analysis in (*defaults, *overrides)}
    return list(by_type.values())


def collect_findings(subject: Subject, analyses: Iterable[Analysis] = ANALYSES) -> list[Finding]:
    """Return the findings from the results that `subject` has. Nothing is computed."""
    subject = subject.fresh
    if subject.lens is None or subject.baseline is None:
        return []
    findings = (finding for analysis in analyses for finding in analysis.list_findings(subject))
    return [(topic, text) for topic, text in findings if text]
