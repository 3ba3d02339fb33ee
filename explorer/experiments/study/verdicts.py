"""A study's three verdicts, each derived by an explicit rule."""

from dataclasses import dataclass

import numpy as np

from explorer.core.study import GapChange, StudyVerdict, UnitRow
from explorer.experiments.study.design import MIN_GROUP_SIZE, RANDOM_SET_COUNT, TOP_K, StudyDesign

MIN_RECURRING_SHARE = 0.5
MIN_RECURRING_UNITS = 5

_HOLDS, _SPECIFIC = "Does it hold on unseen prompts?", "Is it specific?"


@dataclass(frozen=True)
class HeldOutResult:
    verdicts: tuple[StudyVerdict, StudyVerdict]
    gap_changes: tuple[GapChange, ...] = ()
    convergence: float | None = None
    shuffled: tuple[float, ...] = ()


def evaluate_recurrence(units: tuple[UnitRow, ...], group_sizes: list[int]) -> StudyVerdict:
    question = "Does it recur?"
    large_groups = [group for group, size in enumerate(group_sizes) if size >= MIN_GROUP_SIZE]
    if not large_groups:
        return StudyVerdict(question, None, "cannot tell", f"No group has {MIN_GROUP_SIZE} prompts.")
    count = max(sum(row.groups[g].in_top >= MIN_RECURRING_SHARE for row in units) for g in large_groups)
    neurons, heads = TOP_K.values()
    evidence = (
        f"{count} units are among the top {neurons} neurons or top {heads} heads on at least half "
        f"of one group's prompts; {MIN_RECURRING_UNITS} are needed."
    )
    does_recur = count >= MIN_RECURRING_UNITS
    return StudyVerdict(question, does_recur, "recurs" if does_recur else "does not recur", evidence)


def evaluate_held_out(design: StudyDesign | None, measured: dict[int, tuple[float, ...]]) -> HeldOutResult:
    """Evaluate the held-out test.

    `measured` maps each held-out prompt to its effects, in the order of `StudyDesign.build_batch`.
    """
    if design is None:
        reason = f"The test needs two groups of at least {MIN_GROUP_SIZE} prompts that reach a decision."
        holds, specific = (StudyVerdict(question, None, "cannot tell", reason) for question in (_HOLDS, _SPECIFIC))
        return HeldOutResult((holds, specific))
    columns = zip(*measured.values(), strict=True)
    patched, zeroed, *rest = (dict(zip(measured, column, strict=True)) for column in columns)
    real, random = design.real, rest[:RANDOM_SET_COUNT]
    convergence, moves = real.compute_convergence(patched), real.compute_gap_changes(patched)
    best_random = max(map(real.compute_convergence, random))
    shuffled = [c.compute_convergence(e) for c, e in zip(design.shuffled, rest[RANDOM_SET_COUNT:], strict=True)]
    threshold = float(np.percentile(shuffled, 95, method="weibull"))
    both_move = real.orientation * moves[0] < 0 < real.orientation * moves[1]
    holds_up, is_specific = convergence > max(0, best_random), both_move and convergence > threshold
    holds = StudyVerdict(
        _HOLDS,
        holds_up,
        "holds" if holds_up else "does not hold",
        f"Patching the consensus brings the held-out groups {convergence:.2f} closer; the best of "
        f"{RANDOM_SET_COUNT} matched random sets gives {best_random:.2f}.",
    )
    specific = StudyVerdict(
        _SPECIFIC,
        is_specific,
        "specific" if is_specific else "not specific",
        f"The groups move by {moves[0]:+.2f} and {moves[1]:+.2f}, "
        f"{'' if both_move else 'not '}each toward the other: {convergence:.2f} closer, against "
        f"{threshold:.2f}, the 95th percentile of {len(shuffled)} label shuffles.",
    )
    movements = (
        GapChange("consensus patched", moves),
        GapChange("consensus zeroed", real.compute_gap_changes(zeroed)),
        GapChange("random patched", tuple(np.mean([real.compute_gap_changes(e) for e in random], 0).tolist())),
    )
    return HeldOutResult((holds, specific), movements, convergence, tuple(shuffled))
