"""The cause of a choice."""

from typing import Any, Self

import msgspec

from explorer.analysis.why.analysis import (
    describe_explanation,
    explain_decision,
    get_explanation,
    serialize_explanation,
)
from explorer.analysis.why.records import Cause
from explorer.api.base import ChoiceBase
from explorer.errors import UserError, require_value
from explorer.formatting import escape_text
from explorer.workspace import causes
from explorer.workspace.snapshot import Snapshot


class WhyResult[C: ChoiceBase]:
    """The attributes are the keys of `why --json`."""

    def __init__(self, choice: C, snapshot: Snapshot) -> None:
        self._choice, self._explanation = choice, require_value(get_explanation(snapshot))
        self._sentences, self._data = describe_explanation(snapshot, 200), serialize_explanation(snapshot)
        self.verdict: str = self._data["verdict"]
        self.causes: list[dict[str, Any]] = self._data["causes"]
        self.preconditions: list[dict[str, Any]] = self._data["preconditions"]
        self.instead: str | None = self._data["instead"]

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self._data))

    def without(self, number: int = 1) -> C:
        """Return the same decision in the conversation without cause `number`."""
        return self._choice._apply_action(causes.remove_cause, self._get_cause(number))

    def as_contrast(self, number: int = 1) -> C:
        """Return the choice, with the conversation without cause `number` as its contrast."""
        return self._choice._apply_action(causes.use_cause_as_contrast, self._get_cause(number))

    def _get_cause(self, number: int) -> Cause:
        if not 1 <= number <= len(self.causes):
            raise UserError(
                f"There is no cause {number}: the verdict is {self.verdict}, with {len(self.causes)} found."
            )
        return self._explanation.causes[number - 1]

    def __repr__(self) -> str:
        return "\n".join(map(escape_text, self._sentences)) or f"<{self.verdict}>"


class WhyMixin(ChoiceBase):
    def why(self, *, timeout: float | None = None) -> WhyResult[Self]:
        """Find the smallest sets of context whose removal changes the decision.

        After `timeout` seconds the verdict is "incomplete", and a later call continues the search.
        """
        return WhyResult(self, explain_decision(self._compute_snapshot(), self._engine.run_query, self._cache, timeout))
