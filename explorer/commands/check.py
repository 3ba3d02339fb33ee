"""`check`: a regression test for an agent's decisions."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import RenderableType

from explorer.analysis.query import ModelInfoQuery
from explorer.commands.console import Printer, ProgressLine, print_status
from explorer.commands.study import load_prompts
from explorer.commands.variants import build_intervention_variant
from explorer.core.checks import Replies, Variant
from explorer.core.model import ModelInfo
from explorer.datasets.prompts import PromptFile
from explorer.datasets.rows import PromptForm
from explorer.engine.client import EngineClient
from explorer.engine.factory import create_client
from explorer.errors import UserError
from explorer.experiments.check import summary
from explorer.experiments.check.blame import NOTHING_TO_BLAME, BlamePlanQuery
from explorer.experiments.check.builder import CheckBuilder
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.runner import CheckRunner
from explorer.experiments.check.verdicts import CheckVerdict, evaluate_check
from explorer.experiments.inputs import PromptLoader
from explorer.export.data import to_json
from explorer.export.files import validate_output, write_csv
from explorer.files import replace_atomically
from explorer.formatting import truncate_text
from explorer.paths import refuse_path_collisions, shorten_paths
from explorer.session.store import SessionWriter, validate_save_path
from explorer.views.rendering.themes import Palette
from explorer.views.report import render_table, render_topics
from explorer.workspace.arguments import Arguments
from explorer.workspace.snapshot import Step

_CLOSEST_CALL_COUNT = 5

CheckResults = list[tuple[CheckQuery, tuple[Replies, ...]]]  # the check, and then any blame


@dataclass(frozen=True)
class CheckOptions:
    questions: Path | None
    model: Sequence[str]
    scenario: Sequence[str]
    system_files: Sequence[Path]
    tool_files: Sequence[Path]
    samples: int
    blame: bool
    column: Sequence[str]
    form: PromptForm
    exact: bool
    encoding: str | None
    scheduler: str | None
    as_json: bool
    save: Path | None
    table: Path | None
    force: bool


def run_check(arguments: Arguments, options: CheckOptions) -> bool:
    """Run the check and return whether it passes."""
    builder = CheckBuilder(
        options.scenario, options.samples, arguments.apply_overrides, options.system_files, options.tool_files
    )
    arguments.parse_interventions()  # to report an invalid one before the model loads
    option_pair, printer = arguments.get_option_pair(), Printer()
    file = None
    if options.questions:
        file = PromptFile(
            options.questions, options.column, options.exact, options.encoding, any_step=True, tools=builder.tools
        )
    loader = PromptLoader(file, builder.scenarios[0], option_pair, builder.is_agent_explicit, options.form)
    prompt_set = loader.prompt_set
    _validate_outputs(options, arguments)
    if builder.is_agent_explicit:  # otherwise the model may yet turn the rows into raw text
        builder.build_check(prompt_set)
    with ProgressLine() as progress:
        runner = CheckRunner(progress)
        results, model = _run_models(arguments, options, builder, loader, runner)
    verdict, *blame = (evaluate_check(*result) for result in results)

    if options.table:
        with (
            replace_atomically(options.table) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as output,
        ):
            write_csv(summary.flatten_rows(verdict), output)
    if options.save:
        SessionWriter(options.save).create_file({0: Step.from_check(results, model)})
        print_status(f"Saved. Open it with: decision-explorer replay {options.save}")
    if options.table or options.save:
        runner.delete_checkpoints()
    if options.as_json:
        for text in summary.summarize_untested(verdict):
            print_status(f"Untested: {text}")
        print(to_json(summary.serialize_check(verdict, *blame)), flush=True)
    else:
        printer.print_renderables(_render_report(verdict, blame, printer.palette))
    # Not before, in case the printout was the only copy and nobody read it.
    runner.delete_checkpoints()
    return verdict.passes


def _validate_outputs(options: CheckOptions, arguments: Arguments) -> None:
    tool_files = (spec.partition("=")[2].rpartition(":")[0] for spec in arguments.tool)
    vector_files = (spec.rpartition("=")[0] for spec in arguments.steer)
    inputs: list[str | Path | None] = [options.questions, *options.system_files, *options.tool_files]
    inputs += (*options.scenario, *options.model, *tool_files, *vector_files)
    refuse_path_collisions({"--csv": options.table, "--save": options.save}, inputs)
    if options.table:
        validate_output(options.table, options.force)
        if not os.access(options.table.parent, os.W_OK):
            raise UserError(f"Cannot write in {options.table.parent}. Choose another place.")
    if options.save:
        validate_save_path(options.save)
        if len(options.model) > 1:
            raise UserError("A session holds one model. Use --csv or --json to keep this check.")


def _run_models(
    arguments: Arguments, options: CheckOptions, builder: CheckBuilder, loader: PromptLoader, runner: CheckRunner
) -> tuple[CheckResults, ModelInfo]:
    """Run every scenario on each model, then the interventions and blame on the last one."""
    names, plan = options.model or [""], None
    variants: tuple[Variant, ...] = ()
    replies: tuple[Replies, ...] = ()
    for number, (name, label) in enumerate(zip(names, shorten_paths(names), strict=True), 1):
        spec = replace(arguments, model=name or None).build_model_spec()
        with closing(create_client(spec, options.scheduler, print_status)) as engine:
            model = engine.run_query(ModelInfoQuery(), runner.emit)
            plan = plan or builder.build_check(load_prompts(loader, engine))
            if is_last := number == len(names):
                added = build_intervention_variant(arguments, plan, engine, model)
                plan = plan.replace_fields(variants=plan.variants + added)
            replies += runner.run_variants(engine.map_queries, model, plan, "checking")
            prefix = f"{label}, " if len(names) > 1 else ""
            variants += tuple(v.replace_fields(name=prefix + v.name) for v in plan.variants)
            results = [(plan.replace_fields(variants=variants), replies)]
            if is_last and options.blame:
                results += _run_blame(*results[0], engine, model, runner)
        del engine  # one model in memory at a time
        gc.collect()
    return results, model


def _run_blame(
    check: CheckQuery, replies: tuple[Replies, ...], engine: EngineClient, model: ModelInfo, runner: CheckRunner
) -> CheckResults:
    if not evaluate_check(check, replies).can_blame:
        print_status(NOTHING_TO_BLAME)
        return []
    plan = engine.run_query(BlamePlanQuery(check))
    resumed = plan.resume_from(replies[-1:])  # the baseline is the check's last variant
    return [(plan, runner.run_variants(engine.map_queries, model, resumed, "blaming"))]


def _render_reasons(rows: list[list[str]], palette: Palette) -> Iterator[RenderableType]:
    """Not a table, whose narrow columns would fold a quoted call."""
    for prompt, number, text in rows:
        yield render_topics([("Wrong", truncate_text(prompt, 200)), (f"{number} writes", text)], palette)


def _render_report(verdict: CheckVerdict, blame: list[CheckVerdict], palette: Palette) -> Iterator[RenderableType]:
    yield render_topics(summary.summarize_check(verdict), palette)
    order = summary.rank_questions(verdict)
    unflagged = [index for index in order if summary.get_status(verdict, index) in ("right", "")]
    if flagged := order[: len(order) - len(unflagged)]:
        yield render_table(summary.build_question_table(verdict, flagged))
    if len(reasons := summary.build_reason_table(verdict)) > 1:
        yield from _render_reasons(reasons[1:], palette)
    if unflagged:
        caption = "The closest of the other calls. A margin is the lead in log-probability."
        yield render_table(summary.build_question_table(verdict, unflagged[:_CLOSEST_CALL_COUNT]), caption)
    for blame_verdict in blame:
        heading, *rows = summary.build_blame_table(blame_verdict)
        fixing = [row for row in rows if row[0] != "0"]
        caption = f"Removing any of the other {len(rows) - len(fixing)} parts fixes nothing."
        yield render_table([heading, *fixing], caption)
