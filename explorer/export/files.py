"""Export a session as HTML or JSON, or one of its results as CSV or an image."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from explorer.analysis.base import JsonObject
from explorer.analysis.units.analysis import serialize_units
from explorer.core.base import get_stored_fields
from explorer.errors import UserError
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.summary import flatten_rows
from explorer.export import data, figures
from explorer.export.page import write_page
from explorer.export.redaction import redact_paths
from explorer.figures.result import Result
from explorer.files import refuse_existing, replace_atomically
from explorer.formatting import escape_text
from explorer.paths import refuse_path_collisions
from explorer.session.lock import WriteLock
from explorer.session.recall import find_excluded_checks, list_retained_steps
from explorer.session.store import SessionReader
from explorer.state import tokens
from explorer.views import registry
from explorer.views.units.table import UnitTable
from explorer.workspace.checks import list_verdicts
from explorer.workspace.snapshot import Snapshot, Step

_FORMULA_PREFIXES = ("=", "+", "-", "@")


@dataclass(frozen=True)
class ExportSelection:
    """The steps of a session that are exported, read one at a time."""

    session: SessionReader
    numbers: Sequence[int]
    with_paths: bool
    undone: frozenset[CheckQuery] = frozenset()  # checks outlive an undo, and quote what they tried

    def iter_steps(self, order: int = 1) -> Iterator[Step]:
        for step in map(self.session.read_step, self.numbers[::order]):
            state = step.snapshot.state
            if self.undone.intersection(state.checks):
                step = replace(step, snapshot=step.snapshot.replace_fields(state=state.replace_fields(checks=())))
            if not self.with_paths:
                step = replace(step, snapshot=redact_paths(step.snapshot))
            yield step

    def iter_latest_first(self) -> Iterator[Snapshot]:
        return (registry.restore_snapshot(step.snapshot) for step in self.iter_steps(-1))


def export_session(
    session: SessionReader,
    output: Path,
    *,
    force: bool,
    with_undone: bool,
    with_paths: bool,
    figure: str | None = None,
    step: int | None = None,
) -> None:
    writers: dict[str, Callable[[ExportSelection, IO[str]], None]] = {
        ".html": lambda selection, file: write_page(selection.iter_steps, file),
        ".json": _write_json,
        ".csv": lambda selection, file: write_csv(_select_rows(selection, figure), file),
    }
    suffix, formats = output.suffix.lower(), (*writers, *figures.IMAGE_FORMATS)
    if suffix not in formats:
        raise UserError(f"Cannot tell the format of {output}. End it in {', '.join(formats)}.")
    if figure and suffix in (".html", ".json"):
        raise UserError(f"--figure chooses what a picture or CSV holds. {suffix} holds them all.")
    if step is not None and not 1 <= step <= session.length:
        raise UserError(f"There is no step {step}. This session has {session.length}.")
    refuse_path_collisions({"--output": output}, [session.path])
    validate_output(output, force)
    numbers = [step - 1] if step else range(session.length) if with_undone else list_retained_steps(session)
    undone = frozenset() if step or with_undone else find_excluded_checks(session, numbers)
    selection = ExportSelection(session, numbers, with_paths, undone)
    with replace_atomically(output) as partial:
        if suffix in figures.IMAGE_FORMATS:
            partial.write_bytes(
                figures.render_image(figures.find_figure(selection.iter_latest_first(), figure), suffix)
            )
        else:
            with partial.open("w", encoding="utf-8", newline="") as file:
                writers[suffix](selection, file)


def validate_output(output: Path, force: bool) -> None:
    if not force:
        refuse_existing(output, "Choose another name, or add --force to replace it.")
    with suppress(OSError):  # the write itself reports an unwritable directory
        WriteLock(output).release()  # raises if `output` is a session that is being written


def _write_json(selection: ExportSelection, file: IO[str]) -> None:
    file.write(f'{{"format_version": {selection.session.version}, "steps": [')
    for number, step in enumerate(selection.iter_steps()):
        metadata = {"action": step.action, "time": step.time, "note": step.note}
        file.write(("," if number else "") + "\n" + data.to_json(metadata | data.serialize_snapshot(step.snapshot)))
    file.write("\n]}\n")


def _select_rows(selection: ExportSelection, figure: str | None) -> list[JsonObject]:
    if figure:
        return _flatten_result(figures.find_figure(selection.iter_latest_first(), figure))
    rows = next(filter(None, map(_build_table, selection.iter_latest_first())), None)
    if rows is None:
        raise UserError(f"{selection.session.path} holds no table. Export it as HTML or JSON.")
    return rows


def _flatten_result(result: Result) -> list[JsonObject]:
    (name, labels), *others = result.axes.items()
    columns = list(map(str, others[0][1])) if others else [result.quantity]
    rows = zip(labels, result.values.reshape(len(labels), -1).tolist(), strict=True)
    return [
        {name: label} | {c: None if np.isnan(v) else v for c, v in zip(columns, row, strict=True)}
        for label, row in rows
    ]


def write_csv(rows: Sequence[JsonObject], file: IO[str]) -> None:
    writer = csv.writer(file)
    writer.writerow(map(_escape_cell, rows[0]))
    writer.writerows(map(_escape_cell, row.values()) for row in rows)


def _build_table(snapshot: Snapshot) -> list[JsonObject]:
    if snapshot.decision is None and (check_verdicts := list_verdicts(snapshot)):
        return flatten_rows(check_verdicts[0])
    if (study := snapshot.study) is None or not snapshot.is_study:
        view = registry.get_active_view(snapshot, "units")
        if isinstance(view, UnitTable) and not tokens.get_table_span(snapshot):
            return serialize_units(snapshot, view.list_rows(snapshot))
        result = figures.get_result(view, snapshot)
        return _flatten_result(result) if result else []
    return [
        {"unit": str(row.unit), "consensus": row.consensus, "contrast": row.contrast}
        | {"correlation": row.correlation, "group": group}
        | get_stored_fields(effect)
        for row in study.units
        for group, effect in zip(study.groups, row.groups, strict=True)
    ]


def _escape_cell(cell: Any) -> Any:
    """Escape `cell` so that a spreadsheet does not interpret text as a formula."""
    if not isinstance(cell, str):
        return cell
    text = escape_text(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
