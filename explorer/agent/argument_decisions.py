"""The decision at the value of one argument of a call."""

import json
from bisect import bisect_right
from collections.abc import Sequence

from explorer.agent.options import OptionResolver, make_empty_decision
from explorer.agent.parsing import arguments, threads
from explorer.agent.parsing.reply import Reply
from explorer.core.conversation import ArgumentSelector, CallArgument, Decision, Option
from explorer.core.scenario import EVERY_OTHER, Scenario

_MAX_NAME_LENGTH = 200  # characters of a value that name its option


def make_argument_decision(
    resolver: OptionResolver, scenario: Scenario, ids: Sequence[int], start: int, selector: ArgumentSelector
) -> Decision:
    """Return the decision at an argument of the reply `ids[start:]`, which may end with a stop token.

    The options are `selector.options`, or the written value and its likeliest rival in the schema, or
    else the whole value through its closing delimiter against `*`.
    """
    template, tokens = resolver.template, resolver.template.tokens
    reply = Reply.from_ids(template, scenario, ids[:start], ids[start:], finished=True)
    written = {argument.name: argument for argument in arguments.locate_arguments(reply)}
    argument = written[arguments.resolve_argument_name(selector.name, list(written))]
    encoded, offsets = tokens.decode_bytes(ids[start:]), threads.get_byte_offsets(tokens, ids[start:])
    first_byte, stop_byte = (
        len(reply.text[:offset].encode(errors="surrogateescape")) for offset in (argument.start, argument.stop)
    )
    first, stop = bisect_right(offsets, first_byte) - 1, min(bisect_right(offsets, stop_byte), len(offsets) - 1)
    value = arguments.format_value(argument.value)
    name = _format_option_name(value)
    decision = make_empty_decision(ids, 0, start + first).replace_fields(
        argument=CallArgument(argument.name, argument.tool, value), taken=name
    )
    choices = arguments.list_choices(scenario.tools, argument.tool, argument.name)
    values = {_format_option_name(text): text for text in (value, *choices)}
    options = list(selector.options or values)
    if len(options) == 1 or options == [name, EVERY_OTHER]:
        span = tuple(ids[start + first : start + stop])
        pair = Option(name, span, tokens.piece(span[0])), decision.options[1]
        return decision.replace_fields(options=pair, is_span=True)

    lead, source, closing = (
        part.decode(errors="ignore")
        for part in (
            encoded[offsets[first] : first_byte],
            encoded[first_byte:stop_byte],
            encoded[stop_byte : offsets[stop]],
        )
    )
    indent = source[: len(source) - len(source.lstrip())] * (scenario.style == "commands")

    def spell_value(text: str) -> str:
        if text == value:
            return source
        if isinstance(argument.value, bool) and source.istitle():  # as in Python's notation
            return text.title()
        is_quoted = encoded[:first_byte].endswith(b'"')
        return json.dumps(text, ensure_ascii=source.isascii() and "\\u" in source)[1:-1] if is_quoted else indent + text

    spellings = tuple((option, lead + spell_value(values.get(option, option)) + closing) for option in options)
    decision = decision.replace_fields(spellings=spellings, taken=name if name in options else None)
    candidates = options if len(options) > 2 else ()
    return resolver.select_pair(decision, options, candidates).replace_fields(spaced=None)


def _format_option_name(value: str) -> str:
    """Return `value`, in quotes if it would be blank or stand for every other option."""
    return json.dumps(value) if value.strip() in ("", EVERY_OTHER) else value[:_MAX_NAME_LENGTH]
