"""Which option a run takes, as text. No winner is named if both options are unlikely."""

from explorer.analysis.lens import Lens
from explorer.core.conversation import Decision, Option
from explorer.core.runs import TIE_TOLERANCE
from explorer.formatting import escape_text, format_probability, quote_text, truncate_text

_NARROW_GAP = 0.2  # odds of 55 to 45


def format_option_name(option: Option, width: int = 20) -> str:
    if not option.ids:
        return "anything else"
    text = option.text.strip()  # with no capital, it would pass for a word or a figure of ours
    return truncate_text(escape_text(text), width) if text[:1].isupper() else quote_text(option.text, width)


def describe_top_token(lens: Lens) -> str:
    piece, logprob = lens.top[-1][0]
    return f"{quote_text(piece)} ({format_probability(logprob)})"


def is_plurality(decision: Decision, lens: Lens) -> bool:
    """Return whether the named option is the top token although `*` has more probability."""
    return lens.gap * lens.get_margin(decision.scored) < 0


def describe_choice(decision: Decision, lens: Lens, *, is_unchanged: bool = False) -> str:
    """Return a clause such as `it prefers ANSWER (0.81) to CALCULATE`."""
    margin = lens.get_margin(decision.scored)
    if lens.has_unlikely_options:
        return f"neither option is likely here: the top token is {describe_top_token(lens)}"
    index, still = int(margin <= 0), "still " * is_unchanged
    winner, loser = (format_option_name(decision.options[n]) for n in (index, 1 - index))
    winning, losing = (format_probability(lens.outputs[n]) for n in (index, 1 - index))
    if abs(margin) < TIE_TOLERANCE:
        return f"it is a tie between {winner} and {loser}"
    if is_plurality(decision, lens):
        reason = "token by token" if decision.is_span else "its top token"
        return f"it {still}writes {winner} ({winning}), {reason}; all others share {losing}"
    if is_unchanged:
        return f"it still prefers {winner} ({winning})"
    return f"it {'barely ' * (abs(margin) < _NARROW_GAP)}prefers {winner} ({winning}) to {loser}"
