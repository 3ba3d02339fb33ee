"""`study`: the analyses across many prompts."""

from contextlib import closing
from pathlib import Path

from explorer import paths
from explorer.analysis.query import ModelInfoQuery
from explorer.commands.console import Printer, ProgressLine, print_status
from explorer.datasets.prompts import PromptFile, PromptSet
from explorer.datasets.rows import PromptForm
from explorer.engine.client import EngineClient
from explorer.engine.factory import create_client
from explorer.experiments.checkpoint import Checkpoint
from explorer.experiments.inputs import PromptLoader
from explorer.experiments.study.groups import validate_groups
from explorer.experiments.study.runner import run_study
from explorer.experiments.study.summary import describe_source, serialize_study
from explorer.export import data
from explorer.session import catalogue
from explorer.session.store import SessionWriter, validate_save_path
from explorer.views.report import render_study_report
from explorer.workspace.arguments import Arguments
from explorer.workspace.snapshot import Step


def load_prompts(loader: PromptLoader, engine: EngineClient) -> PromptSet:
    """Load the prompts, and print how their file was parsed before the long run starts."""
    prompt_set = loader.load_prompts(engine.run_query)
    for topic, text in describe_source(prompt_set.source) if prompt_set.source else ():
        print_status(f"{topic}: {text}")
    return prompt_set


def run_study_command(
    file: PromptFile | None,
    form: PromptForm,
    arguments: Arguments,
    scheduler: str | None,
    as_json: bool,
    save: Path | None,
) -> None:
    scenario, options = arguments.resolve_scenario(), arguments.get_option_pair()
    loader = PromptLoader(file, scenario, options, bool(arguments.scenario), form)
    printer, seed = Printer(), arguments.seed or 0
    validate_groups(loader.prompt_set.prompts)
    if save is None:
        save = catalogue.generate_session_path("study-")
        paths.make_private_directory(save.parent)
    validate_save_path(save)

    with (
        ProgressLine() as progress,
        closing(create_client(arguments.build_model_spec(), scheduler, print_status)) as engine,
    ):
        model = engine.run_query(ModelInfoQuery(), progress)
        prompt_set = load_prompts(loader, engine)
        prompts = tuple(p.replace_fields(scenario=arguments.apply_overrides(p.scenario)) for p in prompt_set.prompts)
        result = run_study(engine.map_queries, prompts, seed, progress).replace_fields(source=prompt_set.source)

    SessionWriter(save).create_file({0: Step.from_study(result, model)})
    # The saved query has derived groups in place of missing ones, and so another checkpoint key.
    Checkpoint(model, prompts, seed).delete_files()
    try:
        if as_json:
            print(data.to_json({"model": model.name} | serialize_study(result)))
        else:
            printer.print_renderables(render_study_report(result, printer.palette, printer.width))
    finally:  # also when the reader of a pipe has gone
        print_status(f"Saved. Open it with: decision-explorer replay {save}")
