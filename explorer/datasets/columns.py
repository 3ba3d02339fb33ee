"""Map a table's columns to the fields of a prompt."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from explorer.errors import UserError

# Each field's column names. If a table has several, the first one listed here is used.
_FIELD_ALIASES = {
    "prompt": "prompt question query instruction input user utterance user_message user_input "
    "prompts questions inputs requested_rewrite.prompt",
    "text": "text clean clean_text clean_prompt clean_prefix clean_input clean_sentence "
    "one_prefix_prefix two_prefix_prefix_good sentence prefix texts sentences",
    "contrast": "contrast corrupted corrupt corrupted_text corrupted_prompt corrupt_prompt "
    "corrupted_input corrupted_prefix corrupted_sentence patch_prefix counterfactual "
    "two_prefix_prefix_bad s2_io_flip_counterfactual.prompt "
    "answer_position_counterfactual.prompt random_counterfactual.prompt",
    "right": "right expected correct right_answer correct_answer expected_answer expected_output "
    "expected_call expected_calls expected_tool_call expected_tool_calls "
    "clean_answer target_true requested_rewrite.target_true.str one_prefix_word_good "
    "two_prefix_word io indirect_object answer target gold label labels",
    "wrong": "wrong incorrect wrong_answer incorrect_answer patch_answer corrupted_answer "
    "corrupt_answer target_false target_new requested_rewrite.target_new.str "
    "one_prefix_word_bad distractor foil s random_counterfactual.label",
    "group": "group category class condition groups",
    "options": "options choices.label choices answers",
    "option_a": "option_a option_1 option1",
    "option_b": "option_b option_2 option2",
    "scenario": "scenario",
    # Parts of published sets, from which `published` makes the fields above.
    "answer_key": "answer_key",
    "contrast_key": "answer_position_counterfactual.answer_key",
    "subject": "requested_rewrite.subject",
    "good": "sentence_good good_sentence",
    "bad": "sentence_bad bad_sentence",
}
_CANDIDATES = {field: names.split() for field, names in _FIELD_ALIASES.items()}
_FIELD_BY_ALIAS = {name: field for field, names in _CANDIDATES.items() for name in names}
LABEL_FIELDS = ("group", "right", "wrong", "options", "option_a", "option_b")
PROMPT_FIELDS = {"prompt", "text", "good"}
_WORD_BOUNDARY = re.compile(r"[\s_-]+|(?<=[a-z0-9])(?=[A-Z][a-z])")
_DUPLICATE_SUFFIX = re.compile(r" #\d+$")


@cache
def normalize_column_name(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name.strip(" \t\xa0\ufeff*:")).lower()


class ColumnMapper:
    """Extracts fields from rows, and records which columns were used."""

    def __init__(self, overrides: Sequence[str] = ()) -> None:
        """Each of `overrides` is FIELD=COLUMN. An empty COLUMN leaves the field unset."""
        self._overrides: dict[str, str] = {}
        for override in overrides:
            field, equals, name = map(normalize_column_name, override.partition("="))
            field = "right" if field == "expected" else field
            if not equals or field not in _CANDIDATES:
                valid_fields = ", ".join(list(_CANDIDATES)[: list(_CANDIDATES).index("scenario") + 1])
                raise UserError(f"--column takes FIELD=NAME, not '{override}'. The fields: {valid_fields}.")
            self._overrides[field] = name
        assigned = {name: field for field, name in self._overrides.items() if name}
        overridden = set(self._overrides)
        if PROMPT_FIELDS & set(assigned.values()):
            overridden |= PROMPT_FIELDS
        self._field_by_column = {n: f for n, f in _FIELD_BY_ALIAS.items() if f not in overridden} | assigned
        self._seen_columns: dict[str, None] = {}
        self.used: dict[str, str] = {}

    def get_field(self, column: str) -> str | None:
        """Return the field that `column` can fill, if any."""
        return self._field_by_column.get(normalize_column_name(column))

    def is_chosen(self, field: str) -> bool:
        """Return whether --column fills `field`, or leaves it empty."""
        return field in self._overrides

    def score_header(self, names: list[str]) -> int:
        fields = {self.get_field(name) for name in names if len(name) < 100} - {None}
        return len(fields) if fields & PROMPT_FIELDS else 0

    def extract_fields(self, cells: dict[str, Any]) -> dict[str, tuple[str, Any]]:
        """Return the column name and the cell value for each field present in `cells`."""
        if list(cells) == [""]:  # a bare list
            return {"prompt": ("", cells[""])}
        self._seen_columns |= dict.fromkeys(cells)
        candidates: dict[str, dict[str, str]] = {}
        for column in cells:
            name = normalize_column_name(_DUPLICATE_SUFFIX.sub("", column))
            if field := self._field_by_column.get(name):
                if name in candidates.setdefault(field, {}):
                    raise UserError(f"there are two `{name}` columns. Remove one.")
                candidates[field][name] = column
        extracted = {}
        for field, columns in candidates.items():
            name = self._overrides.get(field) or min(columns, key=_CANDIDATES[field].index)
            extracted[field] = (columns[name], cells[columns[name]])
        return extracted

    def list_unused(self) -> tuple[str, ...]:
        """Return the unused columns. An entirely unused nested object counts as one column."""
        used_roots = {column.partition(".")[0] for column in self.used}
        unused = (column for column in self._seen_columns if column not in self.used)
        roots = ((column, column.partition(".")[0]) for column in unused)
        return tuple(dict.fromkeys(column if root in used_roots else root for column, root in roots))

    def validate_overrides(self) -> None:
        """Raise `UserError` if an override names an absent column. Call after reading all rows."""
        for name in set(filter(None, self._overrides.values())) - set(map(normalize_column_name, self._seen_columns)):
            available = ", ".join(self._seen_columns) or "none"
            raise UserError(f"--column names '{name}', but the columns are: {available}.")
