"""Inputs and results of a study."""

import unicodedata
from typing import Literal

import numpy as np
from msgspec import field

from explorer.core.base import ArrayRecord, Record
from explorer.core.scenario import Message, Pair, Prompt, Scenario
from explorer.core.units import Unit


def normalize_label(label: str) -> str:
    """Return a key that is equal for spelling variants of one group or option label."""
    folded = unicodedata.normalize("NFKC", label).casefold().strip()
    return folded.rstrip(".:") or folded


class PromptSource(Record, frozen=True):
    """Metadata on how a prompt file was parsed."""

    file: str = field(name="file")  # the file name, without its directory
    # each column, and the field that it fills
    used: dict[str, str] = field(name="used", default_factory=dict)
    unused: tuple[str, ...] = field(name="unused", default=())
    notes: tuple[str, ...] = field(name="notes", default=())
    skipped: tuple[str, ...] = field(name="skipped", default=())  # each invalid row's location and error


class PromptRow(Record, frozen=True):
    text: str = field(name="text")
    scenario: int = field(name="scenario")  # index into `Study.scenarios`
    options: Pair | None = field(name="options")  # as given
    group: str = field(name="group")
    status: Literal["ok", "wrong", "no decision"] = field(name="status")
    detail: str = field(name="detail", default="")  # the option taken, or why there is none
    gap: float | None = field(name="gap", default=None)
    emergence: int | None = field(name="emergence", default=None)
    commitment: int | None = field(name="commitment", default=None)
    # the consensus units' measured effect, on a held-out prompt
    gap_change: float | None = field(name="moved", default=None)
    # what the gap and the effects score: the first against the second
    pair: Pair | None = field(name="pair", default=None)
    expected: str = field(name="expected", default="")
    contrast: tuple[str, ...] = field(name="contrast", default=())
    messages: tuple[Message, ...] = field(name="messages", default=())
    # where the prompt differs from the messages
    remarks: tuple[str, ...] = field(name="remarks", default=())


class GroupEffect(Record, frozen=True):
    """A unit's estimated zero effect over one group's prompts."""

    # share of prompts on which it is among the top k of its kind
    in_top: float = field(name="in_top")
    mean: float = field(name="mean")
    low: float = field(name="low")  # 95% interval of the mean
    high: float = field(name="high")
    same_sign: float = field(name="same_sign")  # share of prompts with the mean's sign


class UnitRow(Record, frozen=True):
    unit: Unit = field(name="unit")
    consensus: bool = field(name="consensus")
    # signed: positive if patching moves the groups together
    contrast: float | None = field(name="contrast")
    correlation: float | None = field(name="correlation")  # of its activation with the gap
    groups: tuple[GroupEffect, ...] = field(name="groups")


class GapChange(Record, frozen=True):
    """Mean measured change of the gap in each compared group, on held-out prompts."""

    label: str = field(name="label")
    changes: tuple[float, ...] = field(name="moves")


class StudyVerdict(Record, frozen=True):
    question: str = field(name="question")
    answer: bool | None = field(name="answer")  # None where the prompts cannot tell
    label: str = field(name="word")
    evidence: str = field(name="evidence")


class ScenarioSummary(Record, frozen=True):
    """Counts for the prompts of one scenario, in a study that compares several."""

    scenario: str = field(name="scenario")
    prompts: int = field(name="prompts")
    wrong: int = field(name="wrong")
    # units in common with the first scenario's own choice
    shared: int | None = field(name="shared")
    chosen: int = field(name="chosen")


class ShareEstimate(Record, frozen=True):
    """A circuit's kept or lost share over the held-out pairs."""

    mean: float = field(name="mean")
    low: float = field(name="low")  # 95% interval of the mean
    high: float = field(name="high")
    random: tuple[float, ...] = field(name="random")  # the mean of each random set of the same size


class PairedCircuit(Record, frozen=True):
    """Heads at all tokens, chosen on half of a study's pairs and measured on the others."""

    heads: tuple[Unit, ...] = field(name="heads")  # strongest first
    kept: ShareEstimate = field(name="kept")
    lost: ShareEstimate = field(name="lost")
    chosen_on: tuple[int, ...] = field(name="chosen_on")  # indices into `Study.prompts`
    held_out: tuple[int, ...] = field(name="held_out")


class Study(ArrayRecord, frozen=True):
    scenarios: tuple[Scenario, ...] = field(name="scenarios")
    prompts: tuple[PromptRow, ...] = field(name="prompts")
    groups: tuple[str, ...] = field(name="groups")  # largest first; the first two are compared
    units: tuple[UnitRow, ...] = field(name="units")
    effects: np.ndarray = field(name="effects")  # listed units × prompts, estimated
    gap_changes: tuple[GapChange, ...] = field(name="movements")
    convergence: float | None = field(name="convergence")
    # convergence under each shuffle of the labels
    shuffled: tuple[float, ...] = field(name="shuffled")
    verdicts: tuple[StudyVerdict, ...] = field(name="verdicts")
    scenario_summaries: tuple[ScenarioSummary, ...] = field(name="wordings")
    seed: int = field(name="seed")
    # None for a scenario's own prompts.
    source: PromptSource | None = field(name="source", default=None)
    # if enough rows have a contrast
    circuit: PairedCircuit | None = field(name="circuit", default=None)
    # 1: the rows hold the largest rise, however low or short-lived
    emergence_version: int = field(name="emergence_version", default=1)

    @property
    def consensus(self) -> tuple[Unit, ...]:
        return tuple(row.unit for row in self.units if row.consensus)

    def get_prompt(self, index: int) -> Prompt:
        row = self.prompts[index]
        scenario = self.scenarios[row.scenario]
        return Prompt(row.text, scenario, row.options, row.group, row.contrast, row.messages, row.expected)
