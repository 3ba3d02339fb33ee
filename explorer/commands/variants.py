"""Build the variant that `check`'s intervention flags add."""

from dataclasses import replace

from explorer.analysis.driver import compute_results, require_run
from explorer.analysis.subject import Subject
from explorer.core.checks import Variant
from explorer.core.model import ModelInfo
from explorer.core.runs import format_interventions
from explorer.core.targets import QuotedText
from explorer.engine.client import EngineClient
from explorer.errors import UserError
from explorer.experiments.check.queries import CheckQuery, CommonPrefixQuery
from explorer.experiments.check.replies import get_max_position
from explorer.workspace.arguments import Arguments
from explorer.workspace.interventions import check_contrast


def build_intervention_variant(
    arguments: Arguments, check: CheckQuery, engine: EngineClient, model: ModelInfo
) -> tuple[Variant, ...]:
    """Return the variant that the intervention flags append, or () if there are none."""
    last, edits = check.variants[-1], arguments.parse_interventions()
    if not edits:
        return ()
    name, prefix = f"{last.name} with {format_interventions(edits)}", tuple[int, ...]()
    if (token := get_max_position(edits)) >= 0:
        prefix = engine.run_query(CommonPrefixQuery(last, check.questions))[: token + 1]
        if len(prefix) <= token:
            raise UserError(
                f"The questions share only their first {len(prefix):,} tokens, so token "
                f"{token:,} differs among them. Name an earlier one, or use --remove."
            )
    for edit in edits:
        edit.target.validate_target(model.layout, len(prefix))
    if any(edit.lacks_contrast for edit in edits):
        quotes = tuple(edit for edit in edits if isinstance(edit.target, QuotedText))
        edits = quotes + _build_reference_subject(arguments, check, engine, model).resolved
    return (last.replace_fields(name=name, interventions=edits, prefix_ids=prefix),)


def _build_reference_subject(
    arguments: Arguments, check: CheckQuery, engine: EngineClient, model: ModelInfo
) -> Subject:
    """Return the subject whose decision determines the contrast.

    It is for the scenario's own question, or else for the check's first question.
    """
    variant = check.variants[-1]
    prompt = variant.build_prompt(check.questions[0])
    if prompt.scenario.question and not check.questions[0].messages:
        prompt = prompt.replace_fields(text=prompt.scenario.question, messages=())
    # So that no tool is run.
    single_step = prompt.replace_fields(scenario=prompt.scenario.replace_fields(max_steps=1))
    subject = Subject.from_prompt(single_step, model).replace_fields(
        # Each question finds quoted text itself.
        interventions=replace(arguments, remove=()).parse_interventions(),
        contrast_prompts=check_contrast(tuple(arguments.contrast)),
    )
    subject = compute_results(subject, lambda s: [s.baseline_query], engine.run_query)
    require_run(subject)
    return subject
