"""Intervention targets. Flags, JSON and the UI share one grammar for them.

Token positions start at 0, a span includes both ends, and positions do not shift when other tokens
are removed.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

from msgspec import field

from explorer.core.base import Record
from explorer.core.units import Kind, Layout, Unit
from explorer.errors import UserError

Scope = Literal["decision", "all"]

_MAX_LISTED_MATCHES = 12
_SPAN_PATTERN = re.compile(r"(\d{1,9})(?:[-–](\d{1,9}))?")


class TokenSpan(Record, frozen=True, tag="Passage"):
    """An inclusive token range. Zeroing it removes its ids and shifts later tokens left."""

    first: int = field(name="first")
    last: int = field(name="last")

    @classmethod
    def from_string(cls, text: str) -> "TokenSpan":
        match = _SPAN_PATTERN.fullmatch(text.strip())
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise UserError(f"Cannot read the tokens '{text}'. Write one as 80, or several as 3-9.")
        return cls(int(match[1]), int(match[2] or match[1]))

    @property
    def positions(self) -> range:
        return range(self.first, self.last + 1)

    @property
    def range_text(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"

    def validate_target(self, layout: Layout, length: int) -> None:
        if not 0 <= self.first <= self.last < length:
            raise UserError(f"There is no token {self.last} before the decision: they are 0 to {length - 1}.")

    def __str__(self) -> str:
        return f"@{self.range_text}"


class Node(Record, frozen=True, tag="Node"):
    """A unit at some token positions. "all" includes tokens that are not yet generated."""

    unit: Unit = field(name="unit")
    scope: Scope | TokenSpan = field(name="at", default="decision")

    @classmethod
    def from_string(cls, text: str, scope: Scope = "decision") -> "Node":
        name, separator, suffix = text.partition("@")
        if not separator:
            return cls(Unit.from_string(name), scope)
        return cls(Unit.from_string(name), "all" if suffix.strip().lower() == "all" else TokenSpan.from_string(suffix))

    def validate_target(self, layout: Layout, length: int) -> None:
        layout.check_unit(self.unit)
        if isinstance(self.scope, TokenSpan):
            self.scope.validate_target(layout, length)

    def __str__(self) -> str:
        suffix = "" if self.scope == "decision" else "@all" if self.scope == "all" else self.scope
        return f"{self.unit}{suffix}"


class AttentionEdge(Record, frozen=True, tag="Reading"):
    """Attention from the decision token to `tokens`.

    Zeroing it (attention knockout) masks its scores before the softmax.
    """

    # a head, a layer's ATTN, or None for every head of the model
    heads: Unit | None = field(name="heads")
    tokens: TokenSpan = field(name="tokens")

    def validate_target(self, layout: Layout, length: int) -> None:
        self.tokens.validate_target(layout, length)
        if self.heads is None:
            return
        layout.check_unit(self.heads)
        if self.heads.kind not in (Kind.HEAD, Kind.ATTN):
            raise UserError(f"Only attention reads tokens, so there is no reading {self}.")
        if not layout.count_units(self.heads.layer, Kind.HEAD):
            raise UserError(f"Layer {self.heads.layer} has no heads, so there is no reading {self}.")

    def __str__(self) -> str:
        return f"{self.heads or 'ATTN'}:{self.tokens.range_text}"


class Path(Record, frozen=True, tag="Path"):
    """The direct effect of `sender` on `receiver`, with the sublayers between frozen."""

    sender: Node = field(name="sender")
    receiver: Node | None = field(name="receiver")  # None: the logits

    def validate_target(self, layout: Layout, length: int) -> None:
        for end in filter(None, (self.sender, self.receiver)):
            end.validate_target(layout, length)
            if end.unit.kind is Kind.RESID:
                raise UserError(f"A path runs between heads, neurons or sublayers, not {end}.")
        if self.receiver and self.sender.unit.depth >= self.receiver.unit.depth:
            raise UserError(f"There is no path {self}: a sender must come before its receiver.")

    def __str__(self) -> str:
        return f"{self.sender}/{self.receiver or 'OUT'}"


class QuotedText(Record, frozen=True, tag="Quote"):
    """The tokens that overlap `text`, at any position. A run stores the resolved span."""

    text: str = field(name="text")

    def validate_target(self, layout: Layout, length: int) -> None:
        if not self.text:
            raise UserError("There is no text to remove. Give some.")

    def find_span(self, pieces: Sequence[str]) -> TokenSpan:
        """Return the span of the only occurrence of `text`, or raise `UserError`.

        `pieces` holds each token's text, which is empty for a token that only starts a character.
        """
        full_text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        spans = []
        for match in re.finditer(f"(?={re.escape(self.text)})", full_text):
            first = bisect_right(ends, match.start())
            while first and not pieces[first - 1]:
                first -= 1
            spans.append(TokenSpan(first, bisect_left(ends, match.start() + len(self.text))))
        if len(spans) == 1:
            return spans[0]
        if not spans:
            raise UserError(f"The text {self} does not stand before the decision. Copy it exactly.")
        locations = ", ".join(map(str, spans[:_MAX_LISTED_MATCHES])) + ", …" * (len(spans) > _MAX_LISTED_MATCHES)
        raise UserError(
            f"The text {self} stands {len(spans)} times: at {locations}. Quote more of it, or give "
            "one of these to --ablate."
        )

    def __str__(self) -> str:
        return f'"{self.text}"'


InterventionTarget = Node | TokenSpan | AttentionEdge | Path | QuotedText


def parse_target(spec: str, scope: Scope = "decision") -> InterventionTarget:
    """Parse `spec` as an intervention target.

    `scope` applies to a unit that specifies no tokens and is not an endpoint of a path.
    """
    text = spec.strip()
    if "/" in text:
        sender, _, receiver = text.partition("/")
        is_output = receiver.strip().upper() == "OUT"
        return Path(Node.from_string(sender), None if is_output else Node.from_string(receiver))
    if ":" in text:
        heads, _, tokens = text.partition(":")
        is_all = heads.strip().upper() == "ATTN"
        return AttentionEdge(None if is_all else Unit.from_string(heads), TokenSpan.from_string(tokens))
    return TokenSpan.from_string(text[1:]) if text.startswith("@") else Node.from_string(text, scope)


def make_node(unit: Unit, token: int, length: int) -> Node:
    """Return `unit` at position `token`. The last of `length` tokens is the decision."""
    return Node(unit) if token == length - 1 else Node(unit, TokenSpan(token, token))


def get_node_position(node: Node, length: int) -> int:
    """Return the last position at which `node` applies, in a run of `length` tokens."""
    return node.scope.last if isinstance(node.scope, TokenSpan) else length - 1


def get_last_position(target: InterventionTarget) -> int:
    """Return the last token position that `target` specifies by number, or -1."""
    match target:
        case TokenSpan(_, last) | AttentionEdge(_, TokenSpan(_, last)) | Node(_, TokenSpan(_, last)):
            return last
        case Path(sender, receiver):
            return max(get_last_position(sender), get_last_position(receiver or sender))
    return -1
