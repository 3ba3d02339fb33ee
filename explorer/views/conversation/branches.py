"""The tree of conversations, as a list to choose from, with each edited variant's gap."""

from collections.abc import Iterator

from explorer.analysis.generation import RerunQuery
from explorer.analysis.lens import Lens, LogitLensQuery
from explorer.core.conversation import Decision
from explorer.core.runs import Run, is_flip
from explorer.formatting import format_signed, quote_text, truncate_text
from explorer.workspace.conversations import find_edit_root
from explorer.workspace.snapshot import Snapshot

_MAX_INDENT = 6  # indents


def list_branches(snapshot: Snapshot) -> list[tuple[str, int]]:
    """Return each branch's label and index, in depth-first order."""
    branches = snapshot.state.branches
    children: dict[int | None, list[int]] = {}
    for number, branch in enumerate(branches):
        children.setdefault(branch.parent, []).append(number)

    def walk_branches() -> Iterator[tuple[int, int]]:
        stack = [(number, 0) for number in children.get(None, [])[::-1]]
        while stack:
            number, depth = stack.pop()
            yield number, depth
            stack += [(child, depth + 1) for child in children.get(number, [])[::-1]]

    gaps = _format_gaps(snapshot)
    width = max(map(len, gaps.values()), default=0)
    return [
        (gaps.get(n, "").ljust(width) + "  " * min(depth, _MAX_INDENT) + _format_branch(snapshot, n), n)
        for n, depth in walk_branches()
    ]


def _format_gaps(snapshot: Snapshot) -> dict[int, str]:
    """Return the baseline gap labels of edited branches and their originals, by index."""

    def get_lens(decision: Decision | None) -> Lens | None:
        return decision and snapshot.get_result(LogitLensQuery(Run(decision.ids), decision.scored))

    texts = {}
    for number, branch in enumerate(snapshot.state.branches):
        first, before = find_edit_root(snapshot.state, number)
        conversation = snapshot.get_result(branch.origin)
        if before is None or conversation is None:
            continue
        after = next(iter(conversation.decisions[branch.after :]), None)
        old, new = get_lens(before), get_lens(after)
        if old is not None:
            texts[first] = f"gap {format_signed(old.gap)} original  "
        if after is None or new is None:
            texts[number] = "no decision  " if after is None else "gap …  "
        elif old is None or after.scored != before.scored:
            texts[number] = f"gap {format_signed(new.gap)}  "
        else:
            is_flipped = is_flip(old.get_margin(after.scored), new.get_margin(after.scored))
            is_flipped = is_flipped and not new.has_unlikely_options
            change = f"{format_signed(new.gap - old.gap)}{', flips' * is_flipped}"
            texts[number] = f"gap {format_signed(new.gap)} ({change})  "
    return texts


def _format_branch(snapshot: Snapshot, number: int) -> str:
    branch = snapshot.state.branches[number]
    conversation, label = snapshot.get_result(branch.origin), truncate_text(branch.label, 44)
    if conversation is None:
        return label
    is_rerun = isinstance(branch.origin, RerunQuery)
    start = conversation.fork_index if is_rerun else conversation.find_question_index(len(conversation.messages)) or 0
    reply = next((message for message in conversation.messages[start:] if message.role == "assistant"), None)
    reply_text = reply and (reply.content or " ".join(call.name for call in reply.tool_calls))
    return f"{label} → {quote_text(reply_text, 32)}" if reply_text else label
