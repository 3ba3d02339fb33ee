"""The tokens of each candidate in a rendering of the prompt, whole or reduced."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from itertools import accumulate, pairwise

from explorer.agent.parsing.segments import find_tool_spans, find_turn_boundary
from explorer.analysis.why.candidates import CandidateTree
from explorer.analysis.why.text_nodes import Node, render_node
from explorer.core.conversation import Conversation


def locate_nodes(tree: CandidateTree, removal: Collection[Node], rendered: Conversation) -> dict[Node, range]:
    """Return the token positions of the nodes that `removal` leaves, in the last thread of `rendered`.

    A text that the template drops or rewrites has no entry.
    """
    thread, is_removed = rendered.threads[-1], tree.make_removal_test(removal)
    pieces = thread.get_display_pieces()
    text, offsets = "".join(pieces), [0, *accumulate(map(len, pieces))]
    spans = dict(zip(tree.list_kept_messages(removal), thread.spans, strict=False))
    stops = [0, *(span.stop for span in spans.values())]
    starts = [*(span.start for span in spans.values()), len(pieces)]
    boundaries = [find_turn_boundary(pieces, *pair) for pair in zip(stops, starts, strict=True)]
    turns = {index: range(*pair) for index, pair in zip(spans, pairwise(boundaries), strict=True)}
    definitions = [range(*pair) for pair in find_tool_spans(pieces, thread.spans, rendered.scenario.tools)]
    located: dict[Node, range] = {}

    def find_text(node: Node, cursor: int, limit: int) -> tuple[int, int] | None:
        content = render_node(node, is_removed).strip()
        forms = filter(None, (content, *(json.dumps(content, ensure_ascii=x)[1:-1] for x in (False, True))))
        return next(
            ((start, start + len(form)) for form in forms if (start := text.find(form, cursor, limit)) >= 0), None
        )

    def locate_text(node: Node, cursor: int, limit: int) -> int:
        """Record `node` and its descendants within the characters `cursor:limit`, and return its end."""
        if match := find_text(node, cursor, limit):
            cursor, limit = match
            located[node] = range(bisect_right(offsets, cursor) - 1, bisect_left(offsets, limit))
        for child in node.children:
            cursor = cursor if is_removed(child) else locate_text(child, cursor, limit)
        return limit if match else cursor

    def locate_root(root: Node, first: int, stop: int) -> None:
        """Locate a whole text in the tokens `first:stop`, or else wherever the template has moved it."""
        window = offsets[first], offsets[stop]
        locate_text(root, *(find_text(root, *window) or find_text(root, 0, len(text)) or window))

    def locate_node(node: Node) -> None:
        origin = tree.origins[node]
        members = [index for index in origin.messages if index in turns]
        if is_removed(node) or not (members or origin.tool):
            return
        if origin.tool:
            name = re.compile(rf"(?<![\w.-]){re.escape(origin.tool)}(?![\w.-])")
            found = ((name.search(text, offsets[r.start], offsets[r.stop]), r) for r in definitions)
            # A description may mention another tool, but a definition names its own first.
            if matches := {match.start() - offsets[r.start]: r for match, r in found if match}:
                located[node] = window = matches[min(matches)]
                locate_root(node.children[0], window.start, window.stop)
        elif not node.is_candidate:  # a text's root
            turn, span = turns[members[0]], spans[members[0]]
            is_content = origin.source != "thought" and span.start < span.stop
            locate_root(node, span.start if is_content else turn.start, max(turn.stop, span.stop))
        else:
            first, last = spans[members[0]], turns[members[-1]]
            is_system = origin.source == "system"  # its turn also holds the tools
            located[node] = range(first.start, first.stop) if is_system else range(turns[members[0]].start, last.stop)
            for child in node.children:
                locate_node(child)
            if is_system and node.children[-1] in located:
                located[node] = located[node.children[-1]]

    for root in tree.roots:
        locate_node(root)
    return {node: positions for node, positions in located.items() if positions}
