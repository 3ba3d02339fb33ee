"""`why`: the cause of one decision, in a few lines."""

import time
from pathlib import Path
from typing import Any

from explorer.analysis import server_comparison
from explorer.analysis.decision import list_warnings
from explorer.analysis.driver import compute_results, run_analysis
from explorer.analysis.query import ModelInfoQuery, Query
from explorer.analysis.result_cache import ResultCache
from explorer.analysis.verdict import describe_choice
from explorer.analysis.why import analysis
from explorer.analysis.why.queries import WhyQuery
from explorer.analysis.why.records import Explanation
from explorer.commands.console import ProgressLine, print_status
from explorer.commands.termination import save_on_exit
from explorer.core.events import Event, QueryResult
from explorer.engine.factory import create_client
from explorer.errors import require_value
from explorer.export.data import to_json
from explorer.formatting import escape_text, format_signed, quote_text
from explorer.session.store import SessionWriter, validate_save_path
from explorer.workspace.arguments import Arguments
from explorer.workspace.snapshot import Snapshot, Step

_QUOTE_WIDTH = 200


def run_why(arguments: Arguments, timeout: float | None, as_json: bool, save: Path | None) -> None:
    state, spec, cache = arguments.build_state(), arguments.build_model_spec(), ResultCache()
    if save is not None:
        validate_save_path(save)
    engine = create_client(spec)

    def run_query(query: Query[Any]) -> Any:
        def on_event(event: Event) -> None:
            progress(event)
            if isinstance(event, QueryResult) and isinstance(event.value, Explanation):
                cache.add_result(WhyQuery(analysis.require_target(snapshot)), event.value)
                print_progress()

        return engine.run_query(query, on_event)

    def print_progress() -> None:
        for sentence in analysis.describe_explanation(snapshot.replace_fields(results=cache.results))[:1]:
            print_status(sentence)

    def save_session(_: BaseException | None) -> None:
        if save is not None:
            current = snapshot.replace_fields(
                state=state.update_display(layer=snapshot.emergence_layer), results=cache.results
            )
            SessionWriter(save).create_file({0: Step("why", time.time(), current)})

    with ProgressLine() as progress:
        snapshot = run_analysis(analysis.WhyAnalysis(), Snapshot(state, run_query(ModelInfoQuery())), run_query, cache)
        analysis.require_target(snapshot)
        snapshot = compute_results(snapshot, lambda s: [server_comparison.build_reply_query(s)], run_query, cache)
        print_progress()
        with save_on_exit(save_session):
            snapshot = analysis.explain_decision(snapshot, run_query, cache, timeout)
    if as_json:
        model = {"model": snapshot.model_info.name, "remarks": snapshot.conversation.remarks}
        print(
            to_json(analysis.serialize_explanation(snapshot) | model | server_comparison.serialize_comparison(snapshot))
        )
        return
    for line in (_describe_decision(snapshot), *analysis.describe_explanation(snapshot, _QUOTE_WIDTH)):
        print(escape_text(line))
    if require_value(analysis.get_explanation(snapshot)).verdict == "incomplete":
        print("The search is incomplete. Raise --timeout to finish it.")
    for warning in list_warnings(snapshot, describes_lens=False):
        print(escape_text(warning))


def _describe_decision(snapshot: Snapshot) -> str:
    decision, lens = require_value(snapshot.decision), require_value(snapshot.baseline)
    clause = f"{describe_choice(decision, lens)} (gap {format_signed(lens.gap)})."
    if decision.argument:
        return f"For the {decision.argument.name} of {decision.argument.tool}, {clause}"
    tool = f" The call is to {quote_text(decision.suboption, 60)}." if decision.suboption else ""
    return f"{clause[0].upper()}{clause[1:]}{tool}"
