"""The commands that only read session files."""

from contextlib import closing
from pathlib import Path
from typing import Any

from explorer.commands.console import Printer
from explorer.export.files import export_session as export_session
from explorer.formatting import escape_text, truncate_text
from explorer.session import catalogue
from explorer.session.store import SessionReader
from explorer.views.report import render_table


def print_sessions() -> None:
    rows = [
        [
            entry.path.stem,
            entry.model,
            truncate_text(escape_text(entry.question), 160),
            str(entry.steps),
            "bundled" if entry.bundled else entry.date,
        ]
        for entry in catalogue.list_sessions()
    ]
    Printer().print_renderables([render_table([["name", "model", "question", "steps", "date"], *rows])])


def run_export(name: str, output: Path, **options: Any) -> None:
    with closing(SessionReader(catalogue.find_session(name))) as session:
        export_session(session, output, **options)
