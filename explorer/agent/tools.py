"""Tool call execution. Failures are returned as text for the model to read."""

import pkgutil
import runpy
from collections.abc import Callable, Iterable, Mapping

from explorer.agent.calculator import evaluate_expression
from explorer.core.scenario import Scenario, ToolCall
from explorer.errors import UserError

ToolFunctions = Mapping[str, Callable[..., object]]


def load_functions(specs: Iterable[str]) -> ToolFunctions:
    """Each spec is NAME=MODULE:FUNCTION or NAME=FILE.py:FUNCTION, from the command line."""
    functions = {}
    for spec in specs:
        name, _, target = spec.partition("=")
        module, _, function = target.rpartition(":")
        if not (name and module and function):
            raise UserError(f"Cannot read --tool {spec}. Write NAME=FILE.py:FUNCTION.")
        try:
            is_file = module.endswith(".py")
            loaded = runpy.run_path(module)[function] if is_file else pkgutil.resolve_name(target)
        except Exception as error:  # the user's own code
            raise UserError(f"Cannot load --tool {spec}: {error!r}. Check the name.") from error
        functions[name] = loaded
    return functions


def run_tool(scenario: Scenario, call: ToolCall | None, functions: ToolFunctions) -> str | None:
    """Return the result of `call`, or None if the user must enter it."""
    if call is None:
        return "error: the tool call cannot be read"
    tool = next((tool for tool in scenario.tools if tool.name == call.name), None)
    if tool is None:
        return f"error: there is no tool named {call.name}"
    arguments = call.parse_arguments()
    has_keywords = isinstance(arguments, dict)
    if function := functions.get(tool.name):
        try:
            return str(function(**arguments) if has_keywords else function(arguments))
        except Exception as error:  # the user's own code
            return f"error: {error}"
    text = " ".join(map(str, arguments.values())) if has_keywords else str(arguments)
    if tool.kind == "calculator":
        return evaluate_expression(text)
    if tool.kind == "fixed":
        replies = {key.casefold(): reply for key, reply in tool.replies.items()}
        return replies.get(text.casefold(), tool.reply or f"error: no result for {text}")
    if tool.kind == "python":
        raise UserError(
            f"The tool {tool.name} is a Python function, which only the command line can name. "
            f"Add --tool {tool.name}=FILE.py:FUNCTION."
        )
    return None
