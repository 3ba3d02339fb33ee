"""The parts of a prompt that a user could leave out, and the conversation without some of them."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from explorer.agent.parsing.segments import START_TOKEN
from explorer.analysis.why.records import Level
from explorer.analysis.why.text_nodes import Node, render_node, split_raw_text, split_text
from explorer.core.conversation import Conversation
from explorer.core.scenario import Message, Scenario, Tool

Removal = frozenset[Node]


@dataclass(frozen=True)
class Origin:
    """Where a node stands: in a range of messages, or in a tool's definition."""

    source: str
    messages: range = range(0)
    tool: str = ""


class CandidateTree:
    """Every removal leaves a conversation in which each call has its result and no turn is empty."""

    def __init__(self, prompt: Conversation) -> None:
        self.prompt, self.origins = prompt, dict[Node, Origin]()
        self._messages, self._scenario = prompt.messages, prompt.scenario
        self._contents: dict[int, Node] = {}
        self._thoughts: dict[int, Node] = {}
        self._owners: dict[int, Node] = {}  # the node that a message is removed with
        self._calls: dict[int, list[Node]] = {}  # by message
        self.tools = {
            tool.name: self._build_tool(tool) for tool in self._scenario.tools if self._scenario.style == "native"
        }
        self.roots = [*self.tools.values(), *self._build_messages()]
        nodes = [node for root in self.roots for node in root.walk_nodes()]
        self.parents = {child: node for node in nodes for child in node.children}
        self.candidates = [node for node in nodes if node.is_candidate]

    def make_removal_test(self, removal: Iterable[Node]) -> Callable[[Node], bool]:
        """Return whether `removal` takes a node away: itself, with an ancestor, or by leaving it empty."""
        removed = set(removal)

        @cache
        def is_dropped(node: Node) -> bool:
            return node in removed or any(all(map(is_dropped, group)) for group in node.groups)

        @cache
        def is_removed(node: Node) -> bool:
            return is_dropped(node) or (node in self.parents and is_removed(self.parents[node]))

        return is_removed

    def normalize_removal(self, removal: Iterable[Node]) -> list[Node]:
        """Return the outermost candidates that `removal` takes away, in the prompt's order."""
        is_removed = self.make_removal_test(removal)

        def iter_outermost(node: Node) -> Iterator[Node]:
            if node.is_candidate and is_removed(node):
                yield node
            else:
                yield from (inner for child in node.children for inner in iter_outermost(child))

        return [node for root in self.roots for node in iter_outermost(root)]

    def list_removable(self, protected: Iterable[Node], kept_index: int = -1) -> list[Node]:
        """Return candidates that can all be removed together, while every node of `protected` stays.

        Of a turn that must stay for that, the part at `kept_index` is left out.
        """
        kept: set[Node] = set()
        for node in protected:
            while node not in kept:
                kept.add(node)
                node = self.parents.get(node, node)
        pending = list(kept)
        while pending:
            for group in pending.pop().groups:
                if kept.isdisjoint(group):
                    kept.add(group[kept_index])
                    pending.append(group[kept_index])
        return [node for node in self.candidates if node not in kept and not node.is_container]

    def list_kept_messages(self, removal: Iterable[Node]) -> list[int]:
        is_removed = self.make_removal_test(removal)
        return [
            index
            for index in range(len(self._messages))
            if not (index in self._owners and is_removed(self._owners[index]))
            and not (index in self._calls and all(map(is_removed, self._calls[index])))
        ]

    def reduce_prompt(self, removal: Iterable[Node]) -> Conversation:
        """Return the prompt without `removal`, as messages that are yet to be rendered."""
        removed = list(removal)
        is_removed, kept = self.make_removal_test(removed), self.list_kept_messages(removed)
        messages = tuple(self._reduce_message(index, is_removed) for index in kept)
        preamble_length = sum(index < self.prompt.preamble_length for index in kept)
        scenario = self._reduce_scenario(messages[:preamble_length], is_removed)
        skipped = range(self.prompt.preamble_length, self.prompt.first_searched_index)
        skipped_count = sum(index in skipped and self._messages[index].is_reply for index in kept)
        return Conversation(scenario, messages, self.prompt.options, preamble_length, skipped_reply_count=skipped_count)

    def _reduce_message(self, index: int, is_removed: Callable[[Node], bool]) -> Message:
        message = self._messages[index]
        if root := self._contents.get(index):
            message = message.replace_fields(content=_render_document(root, is_removed))
        if root := self._thoughts.get(index):
            message = message.replace_fields(reasoning=_render_document(root, is_removed))
        if message.tool_calls and index in self._calls:
            pairs = zip(message.tool_calls, self._calls[index], strict=True)
            message = message.replace_fields(tool_calls=tuple(call for call, node in pairs if not is_removed(node)))
        return message

    def _reduce_scenario(self, preamble: tuple[Message, ...], is_removed: Callable[[Node], bool]) -> Scenario:
        scenario = self._scenario
        if self.tools:
            kept = (tool for tool in scenario.tools if not is_removed(self.tools[tool.name]))
            texts = ((tool, _render_document(self.tools[tool.name].children[0], is_removed)) for tool in kept)
            scenario = scenario.replace_fields(tools=tuple(_replace_description(*pair) for pair in texts))
        if preamble == self._messages[: self.prompt.preamble_length]:
            return scenario
        system = "".join(message.content for message in preamble[:1] if message.role == "system")
        examples = (message.replace_fields(from_tool=False) for message in preamble if message.role != "system")
        return scenario.replace_fields(system=system, examples=tuple(examples))

    def _build_tool(self, tool: Tool) -> Node:
        description = split_text(tool.description, is_required=False)
        self._record_origin(description, Origin(f"{tool.name} description", tool=tool.name))
        node = Node("tool", tool.name, 0, len(tool.name), (description,))
        self.origins[node] = Origin("tool", tool=tool.name)
        return node

    def _build_messages(self) -> Iterator[Node]:
        if self._scenario.style == "raw":
            text = self._messages[0].content
            start_token = START_TOKEN.match(text)
            self._contents[0] = root = split_raw_text(text, start_token.end() if start_token else 0)
            self._record_origin(root, Origin("", range(1)))
            yield root
            return
        last_question = self.prompt.find_question_index(len(self._messages))
        indices = [index for index, message in enumerate(self._messages) if not message.is_prefill]
        for question, group in groupby(indices, self.prompt.find_question_index):
            members = list(group)
            instructions = [index for index in members if self._messages[index].role == "system"]
            turns = [index for index in members if index not in instructions]
            yield from map(self._build_lone_message, instructions)
            if question is None or question == last_question:
                yield from self._build_turns([index for index in turns if index != question], None)
                continue
            exchange = self._create_node("exchange", question, turns[-1] + 1)
            exchange.children = tuple(self._build_turns(turns, exchange))
            yield exchange

    def _build_turns(self, indices: list[int], exchange: Node | None) -> Iterator[Node]:
        """Yield the calls and texts of `indices`. A question or answer goes only with its `exchange`."""
        pending = list(indices)
        while pending:
            index, results = pending.pop(0), list[int]()
            while pending and self._scenario.is_tool_result(self._messages[pending[0]]):
                results.append(pending.pop(0))
            if self._messages[index].role == "assistant" and (results or self._messages[index].tool_calls):
                yield from self._build_calls(index, results)
                continue
            for member in (index, *results):
                yield from self._attach_message(member, exchange) if exchange else [self._build_lone_message(member)]

    def _build_calls(self, index: int, results: list[int]) -> Iterator[Node]:
        message, unmatched = self._messages[index], list(results)
        self._calls[index], call_ids = [], {call.id for call in message.tool_calls}
        for number, call in enumerate(message.tool_calls or [None], 1):
            matches = [result for result in unmatched if call and self._messages[result].tool_call_id == call.id]
            unclaimed = [result for result in unmatched if self._messages[result].tool_call_id not in call_ids]
            own = unmatched if number >= len(message.tool_calls) else (matches or unclaimed)[:1]
            unmatched = [result for result in unmatched if result not in own]
            text = f"{call.name} {call.arguments}" if call else message.content
            node = self._create_node("call", index, max(own, default=index) + 1, text)
            node.children = tuple(root for result in own for root in self._attach_message(result, node))
            self._calls[index].append(node)
        # A command is its message's whole text.
        texts = list(self._split_message(index, is_required=False)) if message.tool_calls else []
        if len(calls := self._calls[index]) == 1:
            calls[0].children = (*texts, *calls[0].children)
        elif any(root.children for root in texts):  # the text goes with the last of the calls
            turn = self._create_node("message", index, max(results, default=index) + 1)
            turn.children = (*texts, *calls)
            turn.require_group(*calls)
            calls = [turn]
        yield from calls

    def _build_lone_message(self, index: int) -> Node:
        node = self._create_node("message", index, index + 1)
        node.children = tuple(self._attach_message(index, node))
        node.is_container = any(inner.is_candidate for root in node.children for inner in root.walk_nodes())
        return node

    def _attach_message(self, index: int, owner: Node) -> Iterator[Node]:
        """Yield the texts of message `index`, which `owner` cannot be without."""
        yield from self._split_message(index, is_required=True)
        owner.require_group(self._contents[index])
        self._owners[index] = owner

    def _split_message(self, index: int, *, is_required: bool) -> Iterator[Node]:
        message, origin = self._messages[index], Origin(self._get_source(index), range(index, index + 1))
        if message.reasoning:
            self._thoughts[index] = split_text(message.reasoning, is_required=False)
            yield self._record_origin(self._thoughts[index], Origin("thought", origin.messages))
        text, start, stop = message.content, 0, len(message.content)
        if message.from_tool:  # the scenario's own wording around a result stays
            prefix, _, suffix = self._scenario.result.partition("{result}")
            start, stop = stop - len(text.removeprefix(prefix)), len(text.removesuffix(suffix))
        self._contents[index] = split_text(text, start, max(start, stop), is_required=is_required)
        yield self._record_origin(self._contents[index], origin)

    def _create_node(self, level: Level, first: int, stop: int, text: str | None = None) -> Node:
        text = self._messages[first].content.strip() if text is None else text
        node = Node(level, text, 0, len(text))
        source = self._get_source(first)
        self.origins[node] = Origin(
            source if level == "message" or source == "example" else "earlier", range(first, stop)
        )
        return node

    def _record_origin(self, root: Node, origin: Origin) -> Node:
        self.origins |= dict.fromkeys(root.walk_nodes(), origin)
        return root

    def _get_source(self, index: int) -> str:
        message = self._messages[index]
        if index < self.prompt.preamble_length and message.role != "system":
            return "example"
        return "tool result" if self._scenario.is_tool_result(message) else message.role.replace("assistant", "model")


def _render_document(root: Node, is_removed: Callable[[Node], bool]) -> str:
    return root.document[: root.start] + render_node(root, is_removed) + root.document[root.stop :]


def _replace_description(tool: Tool, description: str) -> Tool:
    if description == tool.description:
        return tool
    if tool.definition:
        definition = json.loads(tool.definition)
        definition.get("function", definition)["description"] = description
        tool = tool.replace_fields(definition=json.dumps(definition, ensure_ascii=False))
    return tool.replace_fields(description=description)
