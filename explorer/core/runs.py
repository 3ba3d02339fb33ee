"""A run is token ids and a set of interventions: all inputs of a forward pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import field

from explorer.core import alignment
from explorer.core.base import Record
from explorer.core.scenario import Message, Pair, Scenario
from explorer.core.targets import AttentionEdge, InterventionTarget, Node, Path, QuotedText, TokenSpan
from explorer.core.units import Unit
from explorer.errors import UserError

MAX_FACTOR = 1e6
MAX_LISTED_INTERVENTIONS = 30  # more interventions are counted, not listed
TIE_TOLERANCE = 1e-5  # a smaller gap is rounding

TokenIds = tuple[int, ...]
TokenPair = tuple[int | None, int | None]  # None stands for every other token
# The two options whose log-probability difference is the gap: a `TokenPair`, or a span and None.
# A span is a continuation of the decision. Against None, its gap is log P − log(1 − P).
Metric = tuple[int | TokenIds | None, int | TokenIds | None]


def get_span(metric: Metric) -> TokenIds:
    """Return the continuation that `metric` scores, which is empty for a pair of tokens."""
    spans = [option for option in metric if isinstance(option, tuple)]
    if spans and not (spans[0] and None in metric):
        raise UserError(f"Cannot score {metric}: a span must be non-empty, and paired with None.")
    return spans[0] if spans else ()


def get_token_pair(metric: Metric, index: int = 0) -> TokenPair:
    """Return `metric` with any span replaced by its token at `index`."""
    first, second = (option[index] if isinstance(option, tuple) else option for option in metric)
    return first, second


class Contrast(Record, frozen=True, cache_hash=True):
    """Prompts that replace the question, each evaluated at its own first decision.

    With `ids`, it is that one token sequence instead, and `prompts` holds only its description.
    """

    scenario: Scenario = field(name="scenario")
    preamble: tuple[Message, ...] = field(name="preamble")
    options: Pair = field(name="options")
    prompts: tuple[str, ...] = field(name="prompts")
    ids: TokenIds = field(name="ids", default=())
    # Each prompt is evaluated at this argument of its first reply, after the tokens `shared`.
    argument: str = field(name="argument", default="")
    shared: TokenIds = field(name="shared", default=())

    def align_tokens(self, run_ids: TokenIds, prompt_ids: TokenIds) -> list[range]:
        return (alignment.align_reduced_tokens if self.ids else alignment.align_tokens)(run_ids, prompt_ids)


def parse_factor(value: str | float, verb: str) -> float:
    try:
        factor = float(str(value).replace("−", "-"))
    except ValueError:
        factor = math.nan
    if not abs(factor) <= MAX_FACTOR:
        raise UserError(f"Cannot {verb} by '{value}'. Give a number such as 2, 0.5 or -1, at most a million in size.")
    return factor


class Scale(Record, frozen=True, tag="Scale"):
    factor: float = field(name="factor", default=0.0)

    @classmethod
    def from_string(cls, value: str | float) -> "Scale":
        return cls(parse_factor(value, "scale"))

    def __str__(self) -> str:
        return f"×{self.factor:g}" if self.factor else "off"


class Patch(Record, frozen=True, tag="Patch"):
    """Replace an activation with the mean of the contrast prompts' aligned activations.

    The contrast prompts run in full, with no intervention.
    """

    # None, outside a run: whichever contrast is then in use
    contrast: Contrast | None = field(name="contrast", default=None)

    def __str__(self) -> str:
        return "patched"


class SetValues(Record, frozen=True, tag="Fix"):
    """Set a unit's activation to `values`."""

    values: bytes = field(name="values")  # float32

    def __str__(self) -> str:
        return "fixed"


class Steer(Record, frozen=True, tag="Steer"):
    """Add `factor` times a vector, after any other change to the unit.

    The vector is `values`, or else the mean activation at the decision over `toward` minus that
    over `away`, both with no intervention. With neither `values` nor `toward`, the direction is yet
    to be derived from the selected decision.
    """

    factor: float = field(name="factor")
    toward: Contrast | None = field(name="toward", default=None)
    away: Contrast | TokenIds = field(name="away", default=())
    values: bytes = field(name="values", default=b"")  # float32

    def __str__(self) -> str:
        return f"steered {self.factor:+g}".replace("-", "−")


Change = Scale | Patch | SetValues | Steer
ZERO = Scale()


class Intervention(Record, frozen=True):
    target: InterventionTarget = field(name="place")
    change: Change = field(name="change", default=ZERO)

    @property
    def is_steering(self) -> bool:
        return type(self.change) is Steer

    @property
    def lacks_contrast(self) -> bool:
        change = self.change
        return change == Patch() or (type(change) is Steer and not (change.toward or change.values))

    def __str__(self) -> str:
        return f"{self.target} {self.change}"


Interventions = tuple[Intervention, ...]


class Run(Record, frozen=True, cache_hash=True):
    """Token ids and interventions.

    Build one with `add_interventions`, which sorts them so that equal sets compare equal.

    Where interventions on one unit overlap at a token, the one at the decision takes precedence,
    then one on a span, then one at all tokens.
    """

    ids: TokenIds = field(name="ids")
    interventions: Interventions = field(name="interventions", default=())

    @property
    def baseline(self) -> "Run":
        return Run(self.ids) if self.interventions else self

    def add_interventions(self, added: Iterable[Intervention]) -> "Run":
        """Return a copy with `added` merged in and the interventions in canonical order."""
        merged = merge_interventions(self.interventions, added, len(self.ids))
        return Run(self.ids, tuple(sorted(merged, key=str)))

    def remove_target(self, target: InterventionTarget) -> "Run":
        """Return a copy without the interventions on `target`."""
        return Run(self.ids, subtract_target(self.interventions, target, len(self.ids))).add_interventions(())


def merge_interventions(old: Interventions, added: Iterable[Intervention], length: int) -> Interventions:
    """Return `old` plus `added`, where a new intervention replaces an overlapping one.

    Overlap is per unit and token. Steering coexists with the other kinds of change.
    """
    # `added` may have hundreds of items, so targets without an overlap skip the scan.
    targets = {getattr(existing.target, "unit", existing.target) for existing in old}
    for new in added:
        if (target := getattr(new.target, "unit", new.target)) in targets:
            old = tuple(
                remainder
                for existing in old
                for remainder in (
                    subtract_target((existing,), new.target, length)
                    if existing.is_steering == new.is_steering
                    else [existing]
                )
            )
        old = (*old, new)
        targets.add(target)
    return old


def subtract_target(interventions: Interventions, target: InterventionTarget, length: int) -> Interventions:
    """Return `interventions` without their parts that `target` covers."""
    return tuple(
        intervention if remainder is intervention.target else intervention.replace_fields(target=remainder)
        for intervention in interventions
        for remainder in _iter_difference(intervention.target, target, length)
    )


def _iter_difference(old: InterventionTarget, new: InterventionTarget, length: int) -> Iterator[InterventionTarget]:
    if not (isinstance(old, Node) and isinstance(new, Node) and old.unit == new.unit):
        if old != new:
            yield old
    elif new.scope == "all":
        return
    elif old.scope == "all":
        yield old
    else:
        old_span, new_span = (
            scope if isinstance(scope, TokenSpan) else TokenSpan(length - 1, length - 1)
            for scope in (old.scope, new.scope)
        )
        if old_span.last < new_span.first or new_span.last < old_span.first:
            yield old
            return
        ends = (old_span.first, new_span.first - 1), (new_span.last + 1, old_span.last)
        yield from (Node(old.unit, TokenSpan(a, b)) for a, b in ends if a <= b)


def get_row_nodes(unit: Unit) -> tuple[Node, Node]:
    """Return the nodes of `unit`'s table row: at the decision and at all tokens."""
    return Node(unit), Node(unit, "all")


def get_reference_run(run: Run, target: InterventionTarget) -> Run:
    """Return the run against which the effect of `target` is measured.

    It is `run` without the interventions on `target` itself.
    """
    if not run.interventions:
        return run
    equivalent: set[InterventionTarget] = {target}
    if isinstance(target, Node) and isinstance(target.scope, str):
        equivalent = {*get_row_nodes(target.unit)}
    elif isinstance(target, Node) and target.scope == TokenSpan(len(run.ids) - 1, len(run.ids) - 1):
        equivalent.add(Node(target.unit))
    others = tuple(item for item in run.interventions if item.target not in equivalent)
    return run if len(others) == len(run.interventions) else Run(run.ids, others)


def count_unaffected_tokens(interventions: Iterable[Intervention], limit: int, shared: Callable[[Patch], int]) -> int:
    """Return how many leading tokens, up to `limit`, `interventions` leave unchanged."""
    starts = (_find_first_affected(intervention, shared) for intervention in interventions)
    return min([limit, *(position for position in starts if position is not None)])


def _find_first_affected(intervention: Intervention, shared: Callable[[Patch], int]) -> int | None:
    """Return the first position that `intervention` affects, or None for the decision.

    A patch does not affect the `shared(patch)` leading tokens that its contrast also has.
    """
    target, change = intervention.target, intervention.change
    match target.sender if type(target) is Path else target:
        case AttentionEdge() | Node(_, "decision"):
            return None
        case Node() if type(change) is Patch:
            return shared(change)
        case TokenSpan(first, _) | Node(_, TokenSpan(first, _)):
            return first
    return 0


def check_change(target: InterventionTarget, change: Change) -> None:
    if isinstance(target, TokenSpan | AttentionEdge | QuotedText) and change != ZERO:
        raise UserError(f"{target} can be switched off, but not scaled or patched.")


def get_removed_positions(run: Run) -> set[int]:
    targets = (intervention.target for intervention in run.interventions)
    return {position for target in targets if isinstance(target, TokenSpan) for position in target.positions}


def format_interventions(interventions: Sequence[Intervention]) -> str:
    """List `interventions`, or give their count and the last one if there are many.

    Circuit isolation generates hundreds.
    """
    if len(interventions) <= MAX_LISTED_INTERVENTIONS:
        return ", ".join(map(str, interventions))
    return f"{len(interventions):,} interventions, the last {interventions[-1]}"


def is_flip(before: float, after: float) -> bool:
    """Return whether `before` and `after` have different winners. A tie has no winner."""
    return before * after < 0 and min(abs(before), abs(after)) >= TIE_TOLERANCE
