"""Parsing of tool calls in a model family's notation, inferred from one sample call."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from explorer.agent.parsing.parameters import parse_literal, parse_value
from explorer.agent.parsing.reasoning import TAG, ReasoningFormat
from explorer.agent.templates.probes import KEY, NAME, VALUE
from explorer.core.scenario import Tool, ToolCall

ParsedCalls = Iterator[tuple[str, Any]]  # names and arguments
Schemas = dict[str, dict[str, Any]]  # the JSON schema of each tool's parameters, by tool name

_NAME_CHARACTER = r"[\w.\-:/]"
_NAME_PATTERN = f"({_NAME_CHARACTER}+)"
_PYTHON_NAME = re.compile(r"""(?s)"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?<![\w.])(\w[\w.\-:/]*+)(?=\s*[(=])""")
# Parsers raise the last two for deeply nested brackets.
_PARSE_ERRORS = (ValueError, LookupError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError)
# In two families, the model starts a call with a marker that its template does not render.
PYTHON_TAG, _COMMENTARY = "<|python_tag|>", "<|channel|>commentary"


@dataclass(frozen=True)
class CallNotation:
    marker: str  # the text that starts a call
    opening: str  # the text before the tool's name
    start: re.Pattern[str]  # finds a marker in a reply whose reasoning is blanked
    name: re.Pattern[str]  # finds the name, once it is complete
    calls: Callable[[str, Schemas], ParsedCalls]

    def parse_calls(self, text: str, tools: Sequence[Tool]) -> tuple[ToolCall, ...]:
        """Parse the calls in `text`, which starts at a marker.

        Return an empty tuple if `text` is truncated or malformed.
        """
        with suppress(*_PARSE_ERRORS):
            parsed = self.calls(text, {tool.name: tool.parameters for tool in tools})
            return tuple(ToolCall(name, json.dumps({**arguments})) for name, arguments in parsed)
        return ()


def infer_notation(sample: str, reasoning_format: ReasoningFormat, added_tokens: dict[str, int]) -> CallNotation:
    """Infer the notation from `sample`: the rendered sample call, to the end of its turn."""
    opening = sample[: sample.index(NAME)]
    before, _, between = sample[: sample.index(KEY)].rpartition(NAME)
    # A name that ends at a delimiter can hold any other character.
    character = r'[^<>"\n]' if between.startswith((">", '"')) else _NAME_CHARACTER
    name = re.compile(rf"{_make_multiline_pattern(_slice_from_last_tag(before))}({character}++)(?=[\s\S])")
    middle, _, after = sample.partition(KEY)[2].partition(VALUE)
    calls: Callable[[str, Schemas], ParsedCalls]
    if before.rstrip(' :"').endswith('"name'):
        name, calls = re.compile(r'"name"\s*:\s*"([^"]*)"'), _parse_json_calls
    elif between == "(":
        name, calls = re.compile(_NAME_PATTERN + r"\("), _parse_python_calls
    elif between.endswith('{"'):
        calls = partial(_parse_named_calls, name, _parse_json_arguments)
    elif between == "{":
        calls = partial(_parse_named_calls, name, partial(_parse_unquoted_keys, middle.removeprefix(":")))
    else:
        closings = TAG.findall(after)
        key = _make_multiline_pattern(_slice_from_last_tag(between))
        lead = _make_multiline_pattern(middle.rstrip("\n")).replace("true", r"\w+")
        # The newlines that the family puts around a value are not part of it. Others are.
        lead += "\n?" * middle.endswith("\n")
        end = "\n?" * after.startswith("\n") + re.escape(closings[0])
        pair = re.compile(rf'(?s){key}([^<>"\n]+?){lead}(.*?){end}')
        calls = partial(_parse_tagged_calls, name, pair, closings[min(1, len(closings) - 1)])

    tag = TAG.match(opening.lstrip())
    whitespace = opening[: len(opening) - len(opening.lstrip())]
    if reasoning_format.answer:  # the call is addressed in a header, as the answer is
        marker = opening
        others = "|".join(map(re.escape, (reasoning_format.answer, reasoning_format.open_tag)))
        start = rf"(?:\A|(?<=\0)|(?<={re.escape(reasoning_format.close_tag)}))(?!{others})"
        start += rf"{re.escape(opening)}(?={_NAME_CHARACTER}+ ?<)"
        if reasoning_format.answer.startswith(opening):
            name = re.compile(_NAME_PATTERN + "<")
        if _COMMENTARY in sample:
            start += f"|{re.escape(_COMMENTARY)}(?={re.escape(opening)})"
            marker, opening = _COMMENTARY, _COMMENTARY + opening
    elif opening.lstrip().startswith("{"):  # nothing but its keys tells the call from an answer
        marker = '{"'
        start = r'(?<![^\n\0])\{\s*"(?=(?:name|type)"[^{}]*"(?:parameters|arguments)"\s*:)'
        if PYTHON_TAG in added_tokens:
            start += f"|{re.escape(PYTHON_TAG)}"
            marker, opening = PYTHON_TAG, PYTHON_TAG + opening
    else:
        marker = whitespace + (tag[0] if tag else opening.strip())
        start = re.escape(marker.lstrip())
        if whitespace:  # white space that no answer begins with is already the choice
            start = f"(?:{re.escape(whitespace)})?{start}"
    return CallNotation(marker, opening, re.compile(start), name, calls)


def _slice_from_last_tag(text: str) -> str:
    return text[max(0, text.rfind("<"), text.rfind("[")) :]


def _make_multiline_pattern(text: str) -> str:
    return r"\s*".join(map(re.escape, text.split("\n")))


def _parse_json_calls(text: str, _: Schemas) -> ParsedCalls:
    position = 0
    while (position := text.find("{", position)) >= 0:
        call, position = json.JSONDecoder(strict=False).raw_decode(text, position)
        keys = (key for key in ("arguments", "parameters", "args") if key in call)
        arguments = call.get(next(keys, ""), {})
        yield str(call["name"]), json.loads(arguments) if isinstance(arguments, str) else arguments
        if not re.match(r"(?:[\s,;]|<[^<>]+>|\w+(?=<))*\{", text[position:]):
            return


def _parse_python_calls(text: str, _: Schemas) -> ParsedCalls:
    opening = TAG.findall(text)[0]
    closing = opening.replace("start", "end") if "start" in opening else opening.replace("<", "</")
    names: list[str] = []

    def replace_name(match: re.Match[str]) -> str:
        """Names of tools and of arguments need not be Python identifiers."""
        if match[1] is None:
            return match[0]
        names.append(match[1])
        return f"_{len(names) - 1}"

    source = text.removeprefix(opening).partition(closing)[0].strip()
    for statement in ast.parse(_PYTHON_NAME.sub(replace_name, source)).body:
        value: Any = getattr(statement, "value", None)
        for call in getattr(value, "elts", [value]):
            if call.args:
                raise ValueError("arguments have no names")
            arguments = {
                names[int(keyword.arg[1:])]: parse_literal(ast.unparse(keyword.value)) for keyword in call.keywords
            }
            yield names[int(call.func.id[1:])], arguments


def _parse_named_calls(
    name: re.Pattern[str], parse: Callable[[str], tuple[Any, int]], text: str, _: Schemas
) -> ParsedCalls:
    """`parse` returns the arguments at the start of a text, and how many characters to skip."""
    position = 0
    while match := name.search(text, position):
        arguments, length = parse(text[match.end() :])
        position = match.end() + length
        yield match[1], arguments


def _parse_json_arguments(text: str) -> tuple[Any, int]:
    return json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))


def _parse_unquoted_keys(quote: str, text: str) -> tuple[Any, int]:
    """Parse JSON whose keys are unquoted and whose strings are delimited by `quote`."""
    parts = text.split(quote)
    parts[::2] = [re.sub(r"([{,])\s*([^\s{}\[\],:]+)\s*:", r'\1"\2":', p) for p in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return _parse_json_arguments("".join(parts))[0], 0


def _parse_tagged_calls(
    name: re.Pattern[str], pair: re.Pattern[str], closing: str, text: str, schemas: Schemas
) -> ParsedCalls:
    position = 0
    while call := name.search(text, position):
        arguments, position = {}, call.end()
        while (match := pair.search(text, position)) and match.start() < text.index(closing, position):
            arguments[match[1]] = parse_value(match[2], match[1], schemas.get(call[1], {}))
            position = match.end()
        position = text.index(closing, position)  # a call that is cut off has none
        yield call[1], arguments


def _format_json_call(call: ToolCall) -> str:
    arguments = call.parse_arguments()
    is_malformed = arguments == call.arguments
    serialized = arguments if is_malformed else json.dumps(arguments, ensure_ascii=False)
    return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "arguments": {serialized}}}'


def _format_python_call(call: ToolCall) -> str:
    arguments = call.parse_arguments()
    if not isinstance(arguments, dict):
        return f"{call.name}({call.arguments})"
    keywords = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{call.name}({', '.join(keywords)})"


# By their markers, the notations of families whose templates leave calls to the message's text.
CALL_FORMATTERS: dict[str, Callable[[Sequence[ToolCall]], str]] = {
    "<tool_call>": lambda calls: "\n".join(f"<tool_call>\n{_format_json_call(call)}\n</tool_call>" for call in calls),
    "<|tool_call|>": lambda calls: f"<|tool_call|>[{', '.join(map(_format_json_call, calls))}]<|/tool_call|>",
    "<|tool_call_start|>": lambda calls: (
        f"<|tool_call_start|>[{', '.join(map(_format_python_call, calls))}]<|tool_call_end|>"
    ),
}
