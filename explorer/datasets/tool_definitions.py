"""A file of tool definitions: OpenAI's, Anthropic's, or the result of MCP's `tools/list`."""

from collections import Counter
from pathlib import Path
from typing import Any

from explorer.core.scenario import Tool
from explorer.datasets.functions import read_tools
from explorer.errors import UserError, prefix_errors
from explorer.files import iter_json_values, read_text, strip_code_fence

_WRAPPER_KEYS = ("tools", "functions", "result", "request")
# What an MCP server tells its client, and the client does not show to a model.
_MCP_CLIENT_KEYS = {"title", "annotations", "outputSchema", "output_schema", "icons", "execution", "_meta", "meta"}
_DEFINITION_KEYS = {"name", "function", "type", "functionDeclarations", "function_declarations", "toolSpec"}


def read_tool_definitions(path: Path) -> tuple[Tool, ...]:
    """Return the tools in `path`: a list, one on each line, or under `tools` in a request or result."""
    text = strip_code_fence(read_text(path))
    with prefix_errors(path):
        values = list(iter_json_values(text))
        if not values:
            raise UserError("it is empty. Give a JSON list of tool definitions.")
        tools: list[Tool] = []
        for line, value in values:
            with prefix_errors(f"line {line}"):
                try:
                    tools += read_tools(list(map(_drop_client_keys, _unwrap_definitions(value))))
                except RecursionError as error:
                    raise UserError("it is nested too deeply.") from error
        for name, count in Counter(tool.name for tool in tools).most_common(1):
            if count > 1:
                raise UserError(f"the tool '{name:.60}' is defined {count} times. Keep one definition.")
        return tuple(tools)


def _unwrap_definitions(value: Any) -> list[Any]:
    if isinstance(value, UserError):
        raise value
    if isinstance(value, dict) and (key := next((k for k in _WRAPPER_KEYS if value.get(k) is not None), None)):
        return _unwrap_definitions(value[key])
    definitions = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) and item.keys() & _DEFINITION_KEYS for item in definitions):
        raise UserError(
            "it holds something other than tool definitions. Give OpenAI's or Anthropic's `tools`, "
            "or the result of an MCP server's `tools/list`."
        )
    return definitions


def _drop_client_keys(definition: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in definition.items() if key not in _MCP_CLIENT_KEYS}
