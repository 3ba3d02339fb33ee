"""The alignment between the contrast's tokens and the run's, as text."""

from explorer.analysis.maps.queries import AlignmentQuery
from explorer.analysis.subject import Subject
from explorer.formatting import format_count, quote_text


def build_align_query(subject: Subject) -> AlignmentQuery | None:
    return subject.run and subject.contrast and AlignmentQuery(subject.run, subject.contrast)


def get_aligned_token(subject: Subject, token: int) -> str | None:
    """Return the first contrast prompt's token aligned with `token`, or None if pending.

    Return "mean" if it is not aligned with exactly one token.
    """
    pairing = subject.get_result(build_align_query(subject))
    if pairing is None:
        return None
    if token < pairing.shared:
        return subject.pieces[token]
    aligned = pairing.partners[0][token - pairing.shared]
    return aligned[0] if len(aligned) == 1 else "mean"


def describe_alignment(subject: Subject, token: int, *, brief: bool = False) -> str:
    """Describe `token` and the contrast tokens from which a patch takes its value."""
    target, pairing = (quote_text(subject.pieces[token], 12), subject.get_result(build_align_query(subject)))
    if pairing is None:
        return target
    if token < pairing.shared:
        return f"{target}←same" if brief else f"{target}, as in the contrast"
    first, *others = (aligned[token - pairing.shared] for aligned in pairing.partners)
    source = "mean of " * (len(first) > 1) + quote_text("".join(first))
    return f"{target}←{source}" + f" and {format_count(len(others), 'more prompt')}" * bool(others and not brief)
