"""A study as sentences, tables, JSON and labelled arrays."""

from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import ClassVar

import numpy as np

from explorer.analysis.base import Analysis, JsonObject, RequiredQueries
from explorer.analysis.subject import Subject
from explorer.core.base import get_stored_fields
from explorer.core.study import PromptSource, Study
from explorer.experiments.study.queries import StudyQuery
from explorer.figures.result import Result
from explorer.formatting import escape_text, format_count, format_signed, tally_remarks, truncate_text

_MAX_LISTED_ERRORS = 10

TextTable = list[list[str]]  # a heading, then rows


class StudyAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"study": StudyQuery}
    query: StudyQuery | None = None
    by_unit: bool = True  # effects as units × prompts, or else gaps as prompts × groups

    def list_queries(self, subject: Subject) -> RequiredQueries:
        return [self.query]

    def to_result(self, subject: Subject) -> Result | None:
        study = subject.get_result(self.query)
        return study and (build_effect_result if self.by_unit else build_gap_result)(study)


def build_effect_result(study: Study) -> Result:
    axes = {"unit": [str(row.unit) for row in study.units], "prompt": [row.text for row in study.prompts]}
    return Result("Study", "estimated effect of zeroing", study.effects, axes, "signed heat")


def build_gap_result(study: Study) -> Result:
    values = [[row.gap if row.group == g else None for g in study.groups] for row in study.prompts]
    axes = {"prompt": range(1, len(values) + 1), "group": [g or "all" for g in study.groups]}
    return Result("Gap by prompt", "gap", np.array(values, float), axes, "points")


def serialize_study(study: Study) -> JsonObject:
    prompts = [
        {"prompt": row.text, "scenario": study.scenarios[row.scenario].name}
        | get_stored_fields(row, "options", "group", "status", "detail", "gap", "emergence", "commitment", "moved")
        | get_stored_fields(row, "pair", "expected", "contrast")
        | ({"remarks": row.remarks} if row.remarks else {})
        for row in study.prompts
    ]
    units = [
        {"unit": str(row.unit), **get_stored_fields(row, "consensus", "contrast", "correlation")}
        | {"groups": dict(zip(study.groups, row.groups, strict=True)), "effects": effects}
        for row, effects in zip(study.units, study.effects, strict=True)
    ]
    rest = get_stored_fields(study, "groups", "verdicts", "movements", "convergence", "shuffled", "wordings", "seed")
    source = study.source and get_stored_fields(study.source)
    circuit = study.circuit and get_stored_fields(study.circuit, "kept", "lost", "chosen_on", "held_out") | {
        "heads": list(map(str, study.circuit.heads))
    }
    return rest | {"circuit": circuit, "source": source, "prompts": prompts, "units": units}


def describe_source(source: PromptSource) -> Iterator[tuple[str, str]]:
    used = ", ".join(c if c == field else f"{c} as {field}" for c, field in source.used.items())
    columns = [f"Columns used: {used}."] if used else []
    if source.unused:
        columns.append(f"Not used: {', '.join(source.unused)}; --column FIELD=NAME maps one.")
    yield "File", " ".join([f"{source.file}.", *columns, *source.notes])
    for error in source.skipped[:_MAX_LISTED_ERRORS]:
        yield "Left out", error
    if more := source.skipped[_MAX_LISTED_ERRORS:]:
        yield "Left out", f"{len(more):,} more, which the JSON lists."


def summarize_study(study: Study) -> Iterator[tuple[str, str]]:
    statuses = Counter(row.status for row in study.prompts)
    yield (
        "Prompts",
        (
            f"{format_count(len(study.prompts), 'prompt')}: {statuses['wrong']} decided wrongly, "
            f"{statuses['no decision']} with no decision."
            + " The two largest groups are compared."
            * (len(study.groups) > 2)
        ),
    )
    pairs = {row.pair for row in study.prompts if row.pair and row.group in study.groups[:2]}
    if len(pairs) == 1:
        yield "Gap", " against ".join(f"'{option}'" for option in pairs.pop()) + "."
    elif pairs:
        reversal = f", and the reverse in {study.groups[1]}" if len(study.groups) > 1 else ""
        yield "Gap", f"Each prompt's right option against its other one{reversal}."
    for verdict in study.verdicts:
        yield verdict.question, f"{verdict.label.upper()}. {verdict.evidence}"
    if study.circuit:
        yield "Its heads", f"{', '.join(map(str, study.circuit.heads))}, each at all tokens."
    if study.gap_changes:
        moves = (f"{each.label} {' and '.join(map(format_signed, each.changes))}" for each in study.gap_changes)
        yield "Held-out moves", f"For {' and '.join(study.groups[:2])}: {'; '.join(moves)}."
    for wording in study.scenario_summaries:
        shared = (
            "too few prompts to choose units"
            if wording.shared is None
            else (f"{wording.shared} of its {wording.chosen} units are also the first scenario's")
        )
        yield (
            f"Scenario {wording.scenario}",
            f"{format_count(wording.prompts, 'prompt')}, {wording.wrong} wrong or undecided; {shared}.",
        )
    yield from tally_remarks((row.remarks for row in study.prompts), "prompt")
    if study.source:
        yield from describe_source(study.source)


def build_group_table(study: Study) -> TextTable:
    rows = [["group", "prompts", "gap: median (range)", "emergence", "commitment"]]
    for group in study.groups:
        members = [row for row in study.prompts if row.group == group]
        gaps = [row.gap for row in members if row.gap is not None] or [0.0]
        spread = f"{format_signed(median(gaps))} ({format_signed(min(gaps))} to {format_signed(max(gaps))})"
        layers = [_format_layers([getattr(row, name) for row in members]) for name in ("emergence", "commitment")]
        rows.append([escape_text(group), str(len(members)), spread, *layers])
    return rows


def build_unit_table(study: Study) -> TextTable:
    heading = ["unit", "contrast", "r"]
    for group in study.groups:
        heading += [f"{truncate_text(escape_text(group), 9)} top", "~effect (95%)", "sign"]
    rows = [heading]
    for row in study.units:
        cells = [f"{row.unit}{'*' * row.consensus}", format_optional(row.contrast), format_optional(row.correlation)]
        for stats in row.groups:
            interval = f"{format_signed(stats.mean)} ({format_signed(stats.low)}, {format_signed(stats.high)})"
            cells += [f"{stats.in_top:.0%}", interval, f"{stats.same_sign:.0%}"]
        rows.append(cells)
    return rows


def build_prompt_table(study: Study) -> TextTable:
    rows = [["prompt", "group", "status", "gap", "took"]]
    return rows + [
        [escape_text(row.text), escape_text(row.group), row.status, format_optional(row.gap), escape_text(row.detail)]
        for row in study.prompts
    ]


def _format_layers(layers: list[int | None]) -> str:
    counts = Counter(layer for layer in layers if layer is not None).most_common()
    shown = ", ".join(f"L{layer} on {count}" for layer, count in counts[:3])
    return shown + ", …" * (len(counts) > 3) or "–"


def format_optional(value: float | None) -> str:
    return "–" if value is None else format_signed(value)
