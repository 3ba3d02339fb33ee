"""`report`: the app's analyses, without a screen."""

import sys
from pathlib import Path

from explorer.analysis.driver import describe_truncation, require_run
from explorer.analysis.steering import SteeringVectorsQuery
from explorer.commands.console import Printer, ProgressLine
from explorer.commands.headless import HeadlessRunner
from explorer.commands.report_analyses import ReportOptions, run_analyses
from explorer.commands.termination import save_on_exit
from explorer.controller.live import LiveExploration
from explorer.core.units import Unit
from explorer.datasets.vectors import validate_vector_path, write_vectors
from explorer.export import data
from explorer.formatting import escape_text
from explorer.paths import refuse_path_collisions
from explorer.session.store import SessionWriter, validate_save_path
from explorer.views.report import render_decision_report
from explorer.workspace import conversations
from explorer.workspace.arguments import Arguments
from explorer.workspace.snapshot import Step


def run_report(arguments: Arguments, options: ReportOptions, as_json: bool, save: Path | None) -> None:
    steps: dict[int, Step] = {}
    live, printer = (
        LiveExploration.from_state(arguments.build_model_spec(), arguments.build_state(), steps.__setitem__),
        Printer(),
    )
    described = Unit.from_string(options.describe) if options.describe else None
    refuse_path_collisions({"--save": save, "--save-vector": options.save_vector})
    if save is not None:
        validate_save_path(save)
    if options.save_vector is not None:
        validate_vector_path(options.save_vector)

    # Import torch only after the arguments are validated.
    from explorer.engine.core import EngineCore

    has_decision = False

    def save_steps(error: BaseException | None) -> None:
        """Save the steps, unless an error such as an unknown unit preceded the decision."""
        is_truncated = bool(describe_truncation(live.snapshot.conversation))
        is_mistake = isinstance(error, Exception) and not (has_decision or is_truncated)
        if save is not None and steps and not is_mistake:
            SessionWriter(save).create_file(steps)

    with save_on_exit(save_steps), ProgressLine() as progress:
        runner = HeadlessRunner(live, EngineCore(live.spec), progress)
        _reach_decision(runner, arguments.decision_index)
        has_decision = True
        if options.save_vector is not None:
            vectors = runner.run_query(SteeringVectorsQuery(live.snapshot.resolved))
            write_vectors(options.save_vector, vectors, live.snapshot.model_info)
        snapshot = run_analyses(runner, options, described)
    if as_json:
        print(data.to_json(data.serialize_snapshot(snapshot)))
    else:
        printer.print_renderables(render_decision_report(snapshot, printer.palette, printer.width))


def _reach_decision(runner: HeadlessRunner, index: int) -> None:
    snapshot = runner.run_until_idle()
    while snapshot.conversation.stop == "tool input" and sys.stdin.isatty():
        calls, last = snapshot.conversation.pending_calls, snapshot.conversation.messages[-1]
        prompt = escape_text(f"Result of {calls[0].name if calls else last.content}: ")
        print(prompt, end="", file=sys.stderr, flush=True)
        snapshot = runner.run_action(conversations.add_follow_up, sys.stdin.readline().strip(), index)
    require_run(snapshot)
