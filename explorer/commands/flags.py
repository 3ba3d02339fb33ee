"""The options that commands share."""

from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click
from click import Choice, IntRange, option

from explorer.errors import UserError

Decorator = Callable[[Any], Any]

FILE_PATH = click.Path(path_type=Path, dir_okay=False)

_COMPARISON_HINTS = {
    "model": "To compare models, give each to `check`.",
    "scenario": "To compare scenarios, give each to `check`.",
    "revision": "To compare revisions, download each and give `check` its directory as a --model.",
}

flag_option = partial(option, is_flag=True)
repeatable_option = partial(option, multiple=True)


class Command(click.Command):
    """Refuses an option that is given twice, where click would keep only the last value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parameters).items():
            is_switch = isinstance(parameter, click.Option) and parameter.is_flag
            takes_many = parameter.multiple or (is_switch and not parameter.secondary_opts)
            if count > 1 and not takes_many and not ctx.resilient_parsing:
                names = " or ".join([parameter.opts[0], *parameter.secondary_opts])
                hint = _COMPARISON_HINTS.get(parameter.name or "", "")
                raise UserError(f"{names} is given {count} times, and takes one value. {hint}".strip())
        return super().parse_args(ctx, args)


class Group(Command, click.Group):
    command_class = Command


class Utf8Text(click.ParamType[str]):
    name = "text"

    def convert(self, value: str, *context: Any) -> str:
        if not value.isprintable() and value != value.encode(errors="replace").decode():
            self.fail("it is not UTF-8 text. Check the terminal's encoding.", *context)
        return value


def _combine_options(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda f, add: add(f), reversed(options), command)


model_option = partial(option, "--model", metavar="NAME", help="A hub name or a folder.")
revision_option = option("--revision", metavar="REV", help="The model's branch, tag or commit.")
model_options = _combine_options(model_option(), revision_option)
runtime_options = _combine_options(
    option("--tokenizer", metavar="NAME", help="A hub name or a folder, if the model has none."),
    option("--chat-template", type=FILE_PATH, help="A Jinja template, such as the server's, in place of the model's."),
    option("--device", default="auto", metavar="NAME", help="auto, cpu, mps, cuda or cuda:N."),
    option(
        "--weights", type=Choice(["auto", "32", "16"]), default="auto", help="Bits a weight. Arithmetic stays float32."
    ),
    flag_option("--trust-remote-code", help="Run code from the model's repository."),
    repeatable_option("--tool", metavar="NAME=FILE.py:FUNCTION", help="Serve a tool with Python."),
)
scenario_option = partial(
    option,
    "--scenario",
    metavar="NAME|FILE",
    help="calculator, calculator-plain, calculator-native, two-tools, support or a TOML file.",
)
generation_options = _combine_options(
    option("--reasoning/--no-reasoning", default=None, help="Switch the model's reasoning."),
    option("--max-tokens", type=IntRange(1), metavar="N", help="In a reply, reasoning included."),
    option("--temperature", type=float, metavar="T", help="Sample the replies. 0 is greedy."),
    option("--seed", type=IntRange(0, 2**32), help="For sampling, and a study's controls."),
    option("--options", type=Utf8Text(), nargs=2, metavar="A B", help="The two options; B may be '*'."),
)
agent_options = _combine_options(scenario_option(), generation_options)
intervention_options = _combine_options(
    option(
        "--scope",
        type=Choice(["decision", "all"], case_sensitive=False),
        default="decision",
        help="The positions at which interventions act.",
    ),
    repeatable_option("--ablate", metavar="PLACE", help="Switch off a place, such as L28.N759 or @11-15."),
    repeatable_option("--scale", metavar="PLACE=K", help="Multiply a place by K."),
    repeatable_option("--patch", metavar="PLACE", help="Give a place its value on the contrast prompts."),
    repeatable_option(
        "--steer", metavar="UNIT=K", help="Add K times the way to the other option. UNIT may be a saved vector's file."
    ),
    repeatable_option("--remove", type=Utf8Text(), metavar="TEXT", help="Drop the tokens of this text."),
    repeatable_option(
        "--contrast", type=Utf8Text(), metavar="PROMPT", help="In place of the scenario's contrast prompts."
    ),
)
decision_options = _combine_options(
    model_options,
    runtime_options,
    agent_options,
    option("--prompt", type=Utf8Text(), metavar="QUESTION", help="The question for the agent."),
    option("--text", type=Utf8Text(), metavar="RAW", help="Text with no template; its next token is the decision."),
    option("--messages", type=FILE_PATH, help="A transcript, as JSON or JSON Lines."),
    option("--conversation", type=IntRange(1), metavar="N", help="Which of the transcript's."),
    option("--call", type=IntRange(1), metavar="N", help="Which of the transcript's logged requests."),
    option("--tools", type=FILE_PATH, help="Tool definitions that replace the transcript's."),
    option("--decision", type=IntRange(1), metavar="N", help="Which decision of the conversation or the call."),
    option("--argument", type=Utf8Text(), metavar="NAME", help="Decide this argument of the reply's call."),
)
exploration_options = _combine_options(
    decision_options,
    option("--layer", type=int, metavar="L", help="By default, the emergence layer."),
    intervention_options,
)
prompt_file_options = _combine_options(
    repeatable_option("--column", metavar="FIELD=NAME", help="Fill a field, such as prompt, from this column."),
    option(
        "--as",
        "form",
        type=Choice(["auto", "raw", "chat"]),
        default="auto",
        help="Read the rows as raw text, or as questions for the scenario.",
    ),
    flag_option("--exact", help="Add no space before an option, and keep no-break spaces."),
    option("--scheduler", metavar="ADDRESS", help="Send the work to a Dask cluster."),
)
output_options = _combine_options(
    flag_option("--json", "as_json", help="Print one JSON object."),
    option("--save", type=FILE_PATH, help="Keep the result as a session."),
)
session_argument = partial(click.argument, "file", type=click.Path(readable=False))
