"""One text as a tree of sentences, JSON items and words, and its rendering without some of them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise

from explorer.agent.parsing.arguments import iter_json_items
from explorer.agent.parsing.prose import TokenRanges, split_sentences, split_words
from explorer.agent.parsing.reasoning import TAG
from explorer.analysis.why.records import Level

_PIECE = re.compile(r"\n|[^\S\n]*(?:[^\s。！？]+[。！？]*|[。！？]+)|[^\S\n]+")
_WORD_PIECE = re.compile(r"\n|[^\S\n]*(?:\w+|[^\w\s])|[^\S\n]+")
_MARKUP = re.compile(rf"(?:{TAG.pattern}|\s)+")
_MAX_JSON_DEPTH = 8


@dataclass(eq=False)
class Node:
    """A part of a conversation. One that has a `document` is its characters `start:stop`."""

    level: Level
    document: str = ""
    start: int = 0
    stop: int = 0
    children: tuple["Node", ...] = ()
    # The node is removed when all nodes of one of these groups are, so that it is never left empty.
    groups: tuple[tuple["Node", ...], ...] = ()
    is_candidate: bool = True
    is_container: bool = False  # it has no text besides its children's

    @property
    def text(self) -> str:
        return self.document[self.start : self.stop]

    def walk_nodes(self) -> Iterator["Node"]:
        """Yield this node and its descendants in pre-order."""
        yield self
        for child in self.children:
            yield from child.walk_nodes()

    def require_group(self, *group: "Node") -> None:
        """Remove this node with the last of `group`. A group's only member is no candidate by itself."""
        self.groups += (group,) * bool(group)
        if len(group) == 1:
            group[0].is_candidate = False


def split_text(document: str, start: int = 0, stop: int | None = None, *, is_required: bool = True) -> Node:
    """Return the root of `document[start:stop]`, which is not a candidate.

    If `is_required`, a text of one part can be removed only with whatever holds it.
    """
    stop = len(document) if stop is None else stop
    root = Node("message", document, start, stop, is_candidate=False)
    root.children = _split_json(document, start, stop) or _split_ranges("sentence", document, start, stop)
    markup = [index for index, child in enumerate(root.children) if _MARKUP.fullmatch(child.text)]
    for index in markup:  # such as a thought's delimiters
        root.children[index].is_candidate = False
    if is_required:
        removable = [child for child in root.children if child.is_candidate]
        closings = [child.stop for child in root.children if child.text.endswith("</think>")]
        root.require_group(*[child for child in removable if child.start >= max(closings, default=0)])
    return root


def split_raw_text(document: str, start: int) -> Node:
    """Return the sentences and words of `document[start:]`, except the last word."""
    root = Node("message", document, start, len(document), is_candidate=False)
    root.children = _split_ranges("sentence", document, start, len(document))
    for sentence in root.children:
        sentence.children = _split_ranges("word", document, sentence.start, sentence.stop)
        sentence.require_group(*sentence.children)
        sentence.is_container = len(sentence.children) > 1
    for last in root.children[-1:]:
        last.is_candidate = last.children[-1].is_candidate = False
    return root


def render_node(node: Node, is_removed: Callable[[Node], bool]) -> str:
    """Return the text of `node` without its removed descendants.

    Of the separators around a removed run, the one with the most line breaks stays.
    """
    document, children = node.document, node.children
    if not children:
        return node.text
    separators = [document[left.stop : right.start] for left, right in pairwise(children)]
    kept = [index for index, child in enumerate(children) if not is_removed(child)]
    joints = [max(separators[a:b], key=_count_line_breaks) for a, b in pairwise(kept)]
    body = "".join(
        joint + render_node(children[index], is_removed) for joint, index in zip(["", *joints], kept, strict=False)
    )
    return document[node.start : children[0].start] + body + document[children[-1].stop : node.stop]


def _count_line_breaks(separator: str) -> int:
    return separator.count("\n") + separator.count(r"\n")  # the latter in a JSON string


def _split_ranges(level: Level, document: str, start: int, stop: int, masked: str | None = None) -> tuple[Node, ...]:
    """Split `document[start:stop]`, or the equally long `masked`, into sentences or words."""
    text = document[start:stop] if masked is None else masked
    pieces = (_WORD_PIECE if level == "word" else _PIECE).findall(text)
    offsets = [0, *accumulate(map(len, pieces))]
    ranges: TokenRanges = (split_words if level == "word" else split_sentences)(pieces, 0, len(pieces))
    nodes = []
    for first, last in ranges:
        part = text[offsets[first] : offsets[last]]
        end = start + offsets[first] + len(part.rstrip())
        nodes += [Node(level, document, end - len(part.strip()), end)] * bool(part.strip())
    return tuple(nodes)


def _split_json(document: str, start: int, stop: int) -> tuple[Node, ...]:
    """Return the items of `document[start:stop]` if it is a JSON object or array."""
    text = document[start:stop]
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict | list):
            return _split_items(document, stop - len(text.lstrip()), 0)
    return ()


def _split_items(document: str, opening: int, depth: int) -> tuple[Node, ...]:
    items = []
    for start, value_start, stop, value in iter_json_items(document, opening):
        item = Node("item", document, start, stop)
        if isinstance(value, str):
            inner = document[value_start + 1 : stop - 1]
            masked = re.sub(r"\\.", lambda escape: " \n" if escape[0] == r"\n" else escape[0], inner)
            sentences = _split_ranges("sentence", document, value_start + 1, stop - 1, masked)
            item.children = sentences if len(sentences) > 1 else ()
        elif isinstance(value, dict | list) and depth < _MAX_JSON_DEPTH:
            item.children = _split_items(document, value_start, depth + 1)
        item.require_group(*item.children)
        item.is_container = len(item.children) > 1
        items.append(item)
    return tuple(items)
