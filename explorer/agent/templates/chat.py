"""A tokenizer's chat template, as a function from plain data to text."""

import datetime
import inspect
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jinja2

from explorer.core.scenario import Tool, ToolCall
from explorer.errors import UserError

Turn = dict[str, Any]

# Overrides the templates' `strftime_now`, so that a date can be fixed.
_STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{% for part in format.split('%') %}"
    "{% set size = 2 if part[:1] == '-' else 1 %}"
    "{{ part if loop.first else fixed_date.get(part[:size].strip('-'), '')"
    ".lstrip('0' if size == 2 else '') ~ part[size:] }}{% endfor %}{% endmacro %}"
)
_DIRECTIVES = "aAbBdeFHIjmMpSyYzZ"
_RENDER_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError)


class TemplateRejectedError(UserError):
    """The template raised an error for these messages."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The model's chat template refuses these messages: {reason}. Change them to suit it.")
        self.reason = reason


class ChatRenderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        # Of named templates, transformers selects `tool_use` with tools, and otherwise `default`.
        self.requires_tools = isinstance(templates, dict) and "default" not in templates
        if isinstance(templates, dict):
            selectable = [templates[name] for name in ("default", "tool_use") if name in templates]
            templates = "\n".join(selectable or templates.values())
        self.source: str = templates  # for searching; `render_text` renders the selected template

    def render_text(
        self, turns: list[Turn], variables: dict[str, Any], *, prompt: bool, prefill: bool = False, date: str = ""
    ) -> str:
        """Render `turns` with the template's `variables`.

        With `prompt`, the text ends where the model begins to write: after a new reply's header,
        or with `prefill` inside the last turn.
        """
        try:
            source = self._tokenizer.get_chat_template(None, variables.get("tools"))
            if date and "strftime_now" in source:
                source = _STRFTIME_MACRO + source
                variables = variables | {"fixed_date": _format_date_directives(date)}
            text = self._tokenizer.apply_chat_template(
                turns,
                chat_template=source,
                add_generation_prompt=prompt and not prefill,
                continue_final_message=prompt and prefill,
                tokenize=False,
                **variables,
            )
        except _RENDER_ERRORS as error:
            raise TemplateRejectedError(str(error).partition("\n")[0].rstrip(". ")) from error
        return self._unescape_markers(text)

    def escape_control_tokens(self, data: Any) -> Any:
        """Return `data` with control tokens marked, so that a typed <|im_end|> stays text.

        `apply_chat_template` offers this only for whole inputs and only on the way to ids, but the
        tags in a model's own turns must stay tokens. It also skips the keys of objects.
        """
        keys = list(set(_walk_keys(data)))
        marked = self._tokenizer._mark_chat_inputs(self.source, [data, keys], None, None, {}, 1, 0)
        data, marked_keys = marked[0]
        if marked_keys == keys:
            return data
        return _rename_keys(data, dict(zip(keys, marked_keys, strict=True)))

    @cached_property
    def reserved_names(self) -> frozenset[str]:
        """The names that control `apply_chat_template` itself, and so cannot be variables."""
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        internal = {"self", "messages", "conversations", "compiled_template", "fixed_date"}
        return frozenset((parameters.keys() | internal) - {"tools", "documents"})

    @cached_property
    def _markers(self) -> str:
        """The two characters that `escape_control_tokens` puts around a token, or ""."""
        tokens = self.escape_control_tokens(list(self._tokenizer.all_special_tokens))
        return tokens[0][0] + tokens[0][-1] if tokens else ""

    def _unescape_markers(self, text: str) -> str:
        """Restore the markers that a template escaped by printing data with `repr` or as ASCII."""
        for escape in (ascii, json.dumps) if self._markers else ():
            start, end = (re.escape(escape(marker)[1:-1]) for marker in self._markers)
            text = re.sub(rf"{start}(.{{1,200}}?){end}", r"\1".join(self._markers), text)
        return text


def build_tool_schema(tool: Tool) -> dict[str, Any]:
    """Return the tool's definition for a template: as logged, or else in OpenAI's format."""
    return json.loads(tool.definition) if tool.definition else tool.default_definition


def build_call_entry(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.parse_arguments()}
    return {"type": "function", "id": call.id, "function": function}


def _walk_keys(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        yield from data
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from _walk_keys(item)


def _rename_keys(data: Any, names: dict[str, str]) -> Any:
    if isinstance(data, dict):
        return {names[key]: _rename_keys(value, names) for key, value in data.items()}
    return [_rename_keys(item, names) for item in data] if isinstance(data, list) else data


def _format_date_directives(date: str) -> dict[str, str]:
    try:
        day = datetime.date.fromisoformat(date)
    except ValueError as error:
        raise UserError(f"Cannot read the date '{date}'. Write it as 2027-01-31.") from error
    return {letter: day.strftime(f"%{letter}") for letter in _DIRECTIVES}
