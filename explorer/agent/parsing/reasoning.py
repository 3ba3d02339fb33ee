"""A reply's reasoning blocks, inside which commands are ignored."""

import re
from dataclasses import dataclass

MASK_CHARACTER = "\0"
TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")


def mask_match(match: re.Match[str]) -> str:
    return MASK_CHARACTER * len(match[0])


@dataclass(frozen=True)
class ReasoningFormat:
    """A model family's reasoning delimiters, including whitespace."""

    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"
    answer: str = ""  # the answer's own header, in families that address each part of a reply

    @property
    def open_tag(self) -> str:
        return self.opening.strip("\n")

    @property
    def close_tag(self) -> str:
        return self.closing.strip()

    def is_open(self, context: str) -> bool:
        """Return whether `context` ends by opening a reasoning block."""
        return context.rstrip().endswith(self.open_tag)

    def is_closed(self, context: str) -> bool:
        """Return whether `context` ends by closing a reasoning block."""
        return not self.answer and context.rstrip().endswith(self.close_tag)

    def wrap_reasoning(self, reasoning: str, context: str = "") -> str:
        opening = "" if self.is_open(context) else self.opening
        return opening + reasoning + self.closing

    def mask_reasoning(self, reply: str, context: str, call_start: int | None = None) -> str:
        """Return `reply` with its reasoning, closed or not, overwritten.

        Only a thought at the start counts: later tags are quoted text. The exception is a family
        that addresses each part of a reply. `call_start` is the offset of the first call marker.
        """
        if self.answer:
            prefix = self.open_tag if self.is_open(context) else ""
            block = rf"(?s){re.escape(self.open_tag)}.*?(?:{re.escape(self.close_tag)}|\Z)"
            reply = re.sub(block, mask_match, prefix + reply)[len(prefix) :]
        for family in (self, DEFAULT_REASONING):
            if not family.answer and (stop := family._find_reasoning_end(reply, context, call_start)):
                start = 0 if family.is_open(context) else len(reply) - len(reply.lstrip())
                return reply[:start] + MASK_CHARACTER * (stop - start) + reply[stop:]
        return reply

    def split_reasoning(self, content: str) -> tuple[str, str]:
        """Return the leading reasoning of `content` and the rest, both without delimiters."""
        for family in (self, DEFAULT_REASONING):
            reasoning, closed, rest = content.partition(family.close_tag)
            if closed and (family.open_tag in reasoning if family.answer else family._find_reasoning_end(content, "")):
                reasoning = reasoning.replace(family.open_tag, "", 1)
                return reasoning.strip("\n"), self._strip_headers(rest.lstrip("\n"))
        return "", self._strip_headers(content)

    def _find_reasoning_end(self, reply: str, context: str, call_start: int | None = None) -> int:
        """Return the offset after the thoughts with which `reply` begins, or 0 if there is none."""
        opening, closing = re.escape(self.open_tag), re.escape(self.close_tag)
        lead = self.open_tag if self.is_open(context) else ""
        header = r"(?:<[^<>\n]+>\w+\n)?"  # some templates leave the turn's header to the model
        if match := re.match(rf"(?s){header}(?:\s*{opening}.*?(?:{closing}|\Z))+", lead + reply):
            return match.end() - len(lead)
        # With no opening tag, a closing tag ends a thought only if it is not part of a sentence.
        before, closed, after = reply[:call_start].partition(self.close_tag)
        if not closed or self.open_tag in before or self.is_closed(context):
            return 0
        starts_line = not before or before.endswith("\n")
        ends_line = after.startswith("\n") and not before.endswith((" ", "`", '"', "'"))
        return len(before + closed) if starts_line or ends_line else 0

    def _strip_headers(self, text: str) -> str:
        if not self.answer:
            return text
        # A header may also name another addressee than the answer's.
        header = re.sub(r"\w+(?=<)", r"\\w+", re.escape(self.answer))
        marks = (header, *map(re.escape, (self.open_tag, self.close_tag, TAG.findall(self.close_tag)[0])))
        return re.sub("|".join(marks), "", text)


DEFAULT_REASONING = ReasoningFormat()
