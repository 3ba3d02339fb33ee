"""Command-line parsing and dispatch. Slow imports are deferred until a command runs."""

import gc
import io
import os
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click
from click import Choice, IntRange, option
from click.core import ParameterSource

from explorer import __version__
from explorer.commands import flags
from explorer.commands.exit_status import SignalAwareGroup, exit_on_error, exit_on_signal
from explorer.commands.flags import flag_option
from explorer.commands.record import record
from explorer.errors import UserError

if TYPE_CHECKING:
    from explorer.datasets.rows import PromptForm
    from explorer.workspace.arguments import Arguments

_encoding = option("--encoding", metavar="NAME", help="Of the file, such as cp1252, if not Unicode.")
_variant_file = partial(flags.repeatable_option, type=flags.FILE_PATH)


def _build_arguments(given: dict[str, Any]) -> "Arguments":
    from explorer.workspace.arguments import Arguments

    return Arguments(**given)


def _import_screen() -> ModuleType:
    """Import the TUI commands, with garbage collection disabled for speed."""
    os.environ.setdefault("TEXTUAL_FPS", "240")  # how soon a change is drawn; idle costs nothing
    gc.disable()
    from explorer.commands import screen

    gc.freeze()
    gc.enable()
    return screen


@click.group(
    cls=SignalAwareGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@flags.exploration_options
@click.version_option(__version__, message="%(prog)s %(version)s")
@click.pass_context
def explore(context: click.Context, /, **given: Any) -> None:
    """See why a language model decided what it did. With no command, opens the explorer."""
    if command := context.invoked_subcommand:
        for name in given:
            if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                raise UserError(f"Put --{name.replace('_', '-')} after `{command}`, not before it.")
    else:
        _import_screen().explore(_build_arguments(given))


@explore.command()
@flags.exploration_options
@option("--describe", metavar="UNIT", help="Add what this unit says.")
@flag_option("--sweep", help="Measure every unit of the layer.")
@flag_option("--sweep-model", help="Measure every unit of the model.")
@flag_option("--flip", help="Find units that flip the decision when zeroed.")
@flag_option("--flip-by-patching", help="The same, when patched.")
@flag_option("--words", help="Measure the removal of the conversation's parts.")
@flag_option("--readings", help="Measure the blocking of every reading of the layer.")
@option(
    "--map",
    type=Choice(["resid", "attn", "mlp", "heads"], case_sensitive=False),
    help="Measure every layer at every token, or every head at the decision.",
)
@option("--trace", metavar="PLACE", help="List this unit's senders and receivers.")
@flag_option("--circuit", help="Find the circuit, and measure what it keeps and loses.")
@option("--save-vector", type=flags.FILE_PATH, help="Keep the steering vector, as safetensors.")
@flags.output_options
def report(as_json: bool, save: Path | None, **given: Any) -> None:
    """Run the investigation without a screen."""
    from explorer.commands.report import run_report
    from explorer.commands.report_analyses import ReportOptions

    extras = ReportOptions(**{name: given.pop(name) for name in ReportOptions.__dataclass_fields__})
    run_report(_build_arguments(given), extras, as_json, save)


@explore.command()
@flags.decision_options
@option("--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="Stop the search after this.")
@flags.output_options
def why(timeout: float | None, as_json: bool, save: Path | None, **given: Any) -> None:
    """Find the parts of the context that cause a call or an argument.

    Of a log, the last call is explained by default.
    """
    from explorer.commands.why import run_why

    run_why(_build_arguments(given | {"default_to_last_call": True}), timeout, as_json, save)


@explore.command()
@flags.session_argument()
@flags.model_options
@flags.runtime_options
def replay(file: str, **given: Any) -> None:
    """Step through a session or a study, with no model.

    FILE is a path or a name from `sessions`. The options apply if you continue live.
    """
    _import_screen().replay(file, _build_arguments(given))


@explore.command()
@flags.session_argument(required=False)
@flags.model_options
@flags.runtime_options
def resume(file: str | None, **given: Any) -> None:
    """Continue a session live; by default the latest."""
    _import_screen().resume(file, _build_arguments(given))


@explore.command()
def sessions() -> None:
    """List saved and bundled sessions."""
    from explorer.commands import stored

    stored.print_sessions()


@explore.command()
@flags.session_argument()
@flags.model_options
@flags.runtime_options
@flag_option("--download", help="Fetch the session's model if it is missing.")
def verify(file: str, download: bool, **given: Any) -> None:
    """Recompute a session; exit with 1 if anything differs."""
    from explorer.commands.verify import verify_session

    sys.exit(0 if verify_session(file, _build_arguments(given), download) else 1)


@explore.command()
@flags.session_argument()
@option("--output", "-o", type=flags.FILE_PATH, required=True, help="Its ending is its format.")
@option("--figure", metavar="NAME", help="For a picture or CSV: a view's name, such as lens.")
@option("--step", type=int, metavar="N", help="Only this step, numbered as in a replay.")
@flag_option("--force", help="Replace the output if it exists.")
@flag_option("--with-undone", help="Include the steps that were undone.")
@flag_option("--with-paths", help="Name a local model by its full path.")
def export(file: str, output: Path, **choices: Any) -> None:
    """Write a session as HTML or JSON, or one result as CSV, SVG, PNG or PDF."""
    from explorer.commands import stored

    stored.run_export(file, output, **choices)


@explore.command()
@click.argument("prompts", type=flags.FILE_PATH, required=False)
@flags.model_options
@flags.runtime_options
@flags.agent_options
@flags.prompt_file_options
@_encoding
@flags.output_options
def study(
    prompts: Path | None,
    column: tuple[str, ...],
    form: "PromptForm",
    exact: bool,
    encoding: str | None,
    scheduler: str | None,
    as_json: bool,
    save: Path | None,
    **given: Any,
) -> None:
    """Run the instruments across many prompts.

    PROMPTS is a table (CSV, Excel, JSON), a question a line, or a log of conversations. By default
    the scenario's own prompts are used.
    """
    from explorer.commands.study import run_study_command
    from explorer.datasets.prompts import PromptFile

    file = PromptFile(prompts, column, exact, encoding) if prompts else None
    run_study_command(file, form, _build_arguments(given), scheduler, as_json, save)


@explore.command()
@click.argument("questions", type=flags.FILE_PATH, required=False)
@flags.model_option(multiple=True, help="A hub name or a folder. Each one given makes a variant.")
@flags.revision_option
@flags.runtime_options
@flags.scenario_option(multiple=True, help="A bundled name or a TOML file. Each one given makes a variant.")
@_variant_file("--system", "system_files", help="A system prompt for every row. Each one given makes a variant.")
@_variant_file("--tools", "tool_files", help="Tool definitions for every row. Each one given makes a variant.")
@flags.generation_options
@flags.intervention_options
@option("--samples", type=IntRange(1), default=1, metavar="N", help="Replies a question.")
@flag_option("--blame", help="Rank the parts of the last variant's prompt by what their removal fixes.")
@flags.prompt_file_options
@_encoding
@flags.output_options
@option("--csv", "table", type=flags.FILE_PATH, help="Write a row for each question and variant.")
@flag_option("--force", help="Replace the CSV file if it exists.")
def check(**given: Any) -> None:
    """Test an agent's decisions, or a change to it, against many questions.

    QUESTIONS is a file as for `study`, a log of requests or a BFCL file; by default the scenario's
    own are used. Interventions add a last variant. Exits with 1 if a question breaks or, with one
    variant, if any is wrong; also if a row or a label goes untested. An invalid call is always wrong.
    """
    from explorer.commands.check import CheckOptions, run_check

    checking = CheckOptions(**{name: given.pop(name) for name in CheckOptions.__dataclass_fields__})
    sys.exit(0 if run_check(_build_arguments(given), checking) else 1)


explore.add_command(record)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # in an ASCII locale, escape instead of failing
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_signal(), exit_on_error():
        explore(prog_name="decision-explorer")
