"""Prompt groups, expected answers, and the option pair on which each prompt is scored.

Nothing here may depend on the order in which a row lists its options.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from explorer.agent.labels import (
    get_expected_option,
    get_prompt_options,
    is_misspelt_option,
    make_label_error,
    match_label,
)
from explorer.core.conversation import Decision
from explorer.core.scenario import EVERY_OTHER, Pair, Prompt
from explorer.errors import UserError

MAX_GROUPS = 12
NEITHER = "neither"
SINGLE_GROUP = "all"


@dataclass(frozen=True)
class PromptOutcome:
    """The option that the model took for a prompt, and the expected option."""

    decision: Decision
    options: tuple[str, ...]  # all that it could have taken
    taken: str | None
    expected: str | None
    margin: float  # positive if greedy decoding takes the first option

    @classmethod
    def from_decision(cls, prompt: Prompt, decision: Decision, margin: float) -> "PromptOutcome":
        options = list_options(prompt, decision)
        # A `right` column that names no option, such as a sum's answer, leaves it to the group.
        expected = get_expected_option(prompt, options) or get_expected_option(
            prompt.replace_fields(expected=""), options
        )
        is_finer = any(candidate.text == expected for candidate in decision.candidates)
        written = decision.suboption if is_finer and decision.suboption else decision.taken
        taken = match_label(written or "", options)
        if taken is None and prompt.scenario.style == "raw":  # it may rightly go on in many ways
            taken = decision.get_winner(margin).text
        return cls(decision, options, taken, expected, margin)

    @property
    def is_wrong(self) -> bool:
        return self.expected is not None and self.taken != self.expected

    @property
    def option_set(self) -> frozenset[str]:
        return frozenset(map(str.strip, self.decision.pair))


def list_options(prompt: Prompt, decision: Decision) -> tuple[str, ...]:
    """Return all options in the scenario's order, independent of the scored pair."""
    offered = prompt.scenario.named_options if decision.candidates else ()
    decision_options = (option.text for option in (*decision.candidates, *decision.options))
    return tuple(dict.fromkeys((*offered, *decision_options)))


def validate_groups(prompts: tuple[Prompt, ...]) -> None:
    labelled = [prompt for prompt in prompts if prompt.expected and get_prompt_options(prompt)]
    unknown = [prompt for prompt in labelled if get_expected_option(prompt) is None]
    if 0 < len(unknown) < len(labelled):  # if none names an option, the column means another thing
        raise make_label_error(unknown[0], "its scenario")
    _refuse_misspelt_groups([prompt for prompt in prompts if not prompt.expected])
    if len({prompt.group for prompt in prompts}) > MAX_GROUPS:
        raise UserError(
            f"The prompts fall in more than {MAX_GROUPS} groups. Merge some, or take the groups "
            "from another column with --column group=NAME."
        )


def _refuse_misspelt_groups(prompts: Sequence[Prompt]) -> None:
    """Where groups name options, a misspelt one would make rows that can never be wrong."""
    option_groups = {prompt.group for prompt in prompts if get_expected_option(prompt) is not None}
    for prompt in prompts if option_groups else ():
        if prompt.group not in option_groups and is_misspelt_option(prompt.group, prompt):
            raise make_label_error(prompt, "its scenario")


def normalize_option_order(prompts: tuple[Prompt, ...]) -> list[Prompt]:
    """Give rows with equal options the first row's order, so they share forward passes."""
    orders: dict[frozenset[str], Pair | None] = {}
    return [
        prompt.replace_fields(options=orders.setdefault(frozenset(prompt.options or ()), prompt.options))
        for prompt in prompts
    ]


def sort_by_frequency(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name, _ in Counter(names).most_common())


def assign_groups(prompts: Sequence[Prompt], outcomes: dict[int, PromptOutcome]) -> dict[int, str]:
    """Return each prompt's group: its own, else its expected option, else the one taken."""
    ungrouped = {index: outcome for index, outcome in outcomes.items() if not prompts[index].group}
    names = {index: (outcome.expected or outcome.taken or NEITHER).strip() for index, outcome in ungrouped.items()}
    has_own_answers = any(outcome.expected for outcome in ungrouped.values()) and (
        len({outcome.option_set for outcome in ungrouped.values()}) > 1
    )
    if has_own_answers or len(set(names.values())) > MAX_GROUPS:
        names = dict.fromkeys(names, SINGLE_GROUP)
    return {index: prompts[index].group or names[index] for index in outcomes}


def select_compared_options(names: dict[int, str], outcomes: dict[int, PromptOutcome]) -> tuple[str, ...]:
    """Return, for the two largest groups, the option each names or most often takes."""
    groups = sort_by_frequency(names.values())[:2]
    all_options = sort_by_frequency(o for outcome in outcomes.values() for o in outcome.options)
    chosen = [option for group in groups if (option := match_label(group, all_options))]
    for group in groups:
        if not match_label(group, all_options):
            members = (outcome for index, outcome in outcomes.items() if names[index] == group)
            frequent = sort_by_frequency(filter(None, (outcome.expected or outcome.taken for outcome in members)))
            chosen += [option for option in frequent if option not in chosen][:1]
    paired = sort_by_frequency(option for outcome in outcomes.values() for option in outcome.decision.pair)
    return tuple(dict.fromkeys([*chosen, *paired]))[:2]


def select_pair(prompt: Prompt, decision: Decision, labels: Sequence[str]) -> Pair:
    """Return the two scenario options that match `labels`, in the scenario's order."""
    if prompt.options or not decision.candidates:
        return decision.pair
    options = sorted(list_options(prompt, decision), key=lambda option: option == EVERY_OTHER)
    requested = {match_label(label, options) for label in labels}
    matches = [option for option in options if option in requested]
    return (matches[0], matches[1]) if len(matches) == 2 else decision.pair


class PairSigns:
    """For each prompt +1, or -1 if its pair must be reversed to compare with the others.

    If the compared groups share a pair, all prompts use one order. Otherwise the first group has
    its expected option first and the second has it last. That depends on the labels, so each label
    shuffle gets its own signs: with the real labels' signs, merely erasing the answer would appear
    specific.
    """

    def __init__(self, outcomes: dict[int, PromptOutcome], labels: np.ndarray) -> None:
        compared = [outcome for index, outcome in outcomes.items() if labels[index] >= 0]
        self._shared = len({outcome.option_set for outcome in compared}) == 1
        self._signs = np.ones(len(labels), np.float32)
        for index, outcome in outcomes.items():
            first, second = map(str.strip, outcome.decision.pair)
            if self._shared and outcome.option_set == compared[0].option_set:
                leading = compared[0].decision.pair[0]
            else:
                leading = outcome.expected or outcome.decision.get_winner(outcome.margin).text
            self._signs[index] = -1 if leading.strip() == second != first else 1

    def __call__(self, labels: np.ndarray) -> np.ndarray:
        return self._signs if self._shared else np.where(labels == 1, -self._signs, self._signs)
