"""Location of a reply's decisions as text offsets, and the options taken there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from explorer.agent.parsing import word_matching
from explorer.agent.parsing.reply import Reply
from explorer.core.scenario import EVERY_OTHER, TOOL_CALL, Pair, Scenario


@dataclass(frozen=True)
class DecisionPoint:
    offset: int
    options: tuple[str, ...]
    candidates: tuple[str, ...]
    taken: str | None
    suboption: str | None
    spellings: tuple[Pair, ...]
    is_call: bool


def find_decision_points(
    reply: Reply, custom_options: Pair | None, *, follows_prefill: bool = False
) -> list[DecisionPoint]:
    """Return the reply's decision points. An unfinished reply has only those that cannot change.

    With `follows_prefill`, `custom_options` are scored where the prefill ends.
    """
    scenario = reply.scenario
    options = custom_options or scenario.options
    if scenario.style == "raw":
        offset: int | None = 0
    elif follows_prefill and custom_options and not reply.reasoning_stop:
        offset = reply.answer_start
    else:
        offset = _find_offset(reply, options, bool(custom_options))
    point = None if offset is None else make_decision_point(reply, offset, options)
    if point is None or custom_options:
        return [point] if point else []
    points, matched = [point], _match_options(reply, point.offset, scenario.named_options)
    for stage in (*scenario.stages, _get_tool_options(scenario)):
        taken = [option for option in matched if option in stage]
        if taken and not set(stage) <= set(options):
            points.append(replace(point, options=stage, taken=taken[0], suboption=None))
    return points


def make_decision_point(reply: Reply, offset: int, options: tuple[str, ...]) -> DecisionPoint | None:
    """Return the point at `offset`, or None while more text could change its option."""
    scenario, rest, tools = reply.scenario, reply.text[offset:], _get_tool_options(reply.scenario)
    all_options = (*options, *scenario.named_options, *tools)
    is_call = reply.marker is not None and offset == reply.marker.start()
    if not reply.finished:
        needs_name = is_call and any(tool.name in all_options for tool in scenario.tools)
        if (needs_name and reply.name_match is None) or any(
            word_matching.is_match_pending(rest.lstrip(), option.lstrip())
            for option in _get_literal_options(reply, all_options)
        ):
            return None
    matched = _match_options(reply, offset, all_options)
    if not matched and scenario.style != "raw" and not _are_commands(reply, options):
        matched = [o for o in options if word_matching.starts_with_word(rest.lower(), o.strip().lower())]
    ranked = [o for group in (options, scenario.options) for o in (*matched, EVERY_OTHER) if o in group]
    taken = next((o for o in (*ranked, *matched) if o in all_options), None)
    stages = (*sum(scenario.stages, ()), *tools)
    finer = next((option for option in matched if option in stages and option != taken), None)
    uses_scenario_options = _are_scenario_options(scenario, options) or _are_commands(reply, options)
    candidates = _get_candidates(scenario) if uses_scenario_options else ()
    return DecisionPoint(offset, options, candidates, taken, finer, reply.spellings, is_call)


def _match_options(reply: Reply, offset: int, options: Sequence[str]) -> list[str]:
    """Return the `options` that `reply` continues with at `offset`, best match first."""
    matched = word_matching.match_prefixes(reply.text[offset:], _get_literal_options(reply, options))
    if reply.marker and offset == reply.marker.start():
        matched += [reply.name_match[1], TOOL_CALL] if reply.name_match else [TOOL_CALL]
    return matched


def _find_offset(reply: Reply, options: tuple[str, ...], is_custom: bool) -> int | None:
    if not reply.is_past_thought:
        return None
    scenario = reply.scenario
    command = reply.command.start if reply.command else None
    start = reply.header_start if scenario.style == "native" else reply.answer_start
    start = start if is_custom or scenario.style == "native" else None
    are_commands = _are_commands(reply, options)
    if are_commands and (command is not None or not reply.finished):
        return command
    scenario_options = scenario.options if _are_scenario_options(scenario, options) else ()
    literals = [option.strip() for option in _get_literal_options(reply, (*options, *scenario_options))]
    matches = list(word_matching.find_choices(literals, reply.visible))
    standalone = next(filter(word_matching.ends_clause, matches), None)
    if not reply.finished:
        return standalone.start() if standalone and word_matching.is_match_final(standalone) else None
    if are_commands:
        return matches[0].start() if matches else start
    any_case = filter(word_matching.ends_clause, word_matching.find_choices(literals, reply.visible, any_case=True))
    offsets = (
        standalone.start() if standalone else None,
        command if _are_first_tokens(reply, literals) else None,
        *(match.start() for match in (*matches, *any_case)),
        command,
        start,
    )
    return next((offset for offset in offsets if offset is not None), None)


def _get_literal_options(reply: Reply, options: Sequence[str]) -> list[str]:
    """Return the `options` that appear in a reply exactly as they are named."""
    symbolic = {EVERY_OTHER, *dict(reply.spellings)}
    return [option for option in dict.fromkeys(options) if option not in symbolic]


def _get_commands(reply: Reply) -> list[str]:
    if reply.scenario.style == "native":
        return [reply.template.chat_format.notation.marker.strip()]
    return [reply.scenario.answer, *(tool.command for tool in reply.scenario.tools)]


def _are_scenario_options(scenario: Scenario, options: Sequence[str]) -> bool:
    return set(map(str.strip, options)) <= {EVERY_OTHER, *map(str.strip, scenario.named_options)}


def _are_commands(reply: Reply, options: Sequence[str]) -> bool:
    """Return whether `options` select among commands, and not among words of the reply."""
    return any(option in dict(reply.spellings) for option in options) or any(
        word_matching.starts_with_word(option.strip(), command)
        or word_matching.starts_with_word(command, option.strip())
        for option in options
        for command in _get_commands(reply)
    )


def _are_first_tokens(reply: Reply, options: Sequence[str]) -> bool:
    """Return whether `options` appear to be picked from the first tokens of commands."""
    encode = reply.template.tokens.encode_fragment
    prefix_matches = (
        encode(command)[: len(encode(option))] == encode(option)
        for option in options
        for command in _get_commands(reply)
    )
    return any(len(option) > 1 for option in options) and any(prefix_matches)


def _get_tool_options(scenario: Scenario) -> tuple[str, ...]:
    """Return the names of the native tools, if there are at least two."""
    names = tuple(tool.name for tool in scenario.tools)
    return names if scenario.style == "native" and len(names) > 1 else ()


def _get_candidates(scenario: Scenario) -> tuple[str, ...]:
    """Return the most specific options: a stage's options replace their common prefix."""
    staged, tools = sum(scenario.stages, ()), _get_tool_options(scenario)
    candidates = dict.fromkeys(
        name
        for option in scenario.named_options
        for name in (tools if option == TOOL_CALL and tools else [option])
        if not any(other != option and word_matching.starts_with_word(other, option) for other in staged)
    )
    return tuple(name for name in candidates if name != EVERY_OTHER) if len(candidates) > 2 else ()
