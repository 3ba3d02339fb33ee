"""Convert one row's fields to a prompt."""

import ast
import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from explorer.agent.options import check_pair
from explorer.core.scenario import RAW_TEXT, Pair, Prompt, Scenario
from explorer.datasets.objects import to_list
from explorer.datasets.tables import cell_to_text
from explorer.errors import UserError

PromptForm = Literal["auto", "raw", "chat"]

_SPACED_SCRIPTS = r"[^\W_\u0e00-\u0eff\u2e80-\u9fff]"
_STARTS_WORD = re.compile(_SPACED_SCRIPTS)
_ENDS_WORD = re.compile(rf"({_SPACED_SCRIPTS}|[.,:;?!)\]=%])\Z")
_INSIDE_NUMBER = re.compile(r"\d[.,:]?\0\d")


@dataclass
class RowReader:
    options: Pair | None  # for rows that have none
    form: PromptForm
    exact: bool  # add and replace no spaces
    notes: dict[str, None] = field(default_factory=dict)

    def build_prompt(self, row: dict[str, Any], scenario: Scenario) -> Prompt:
        if ("prompt" in row) == ("text" in row):
            state = "filled" if "text" in row else "empty"
            raise UserError(f"give either a `prompt` or a raw `text`; both are {state}.")
        text = self._normalize_spaces(row.get("prompt", row.get("text")))
        row_options = _parse_row_options(row)
        options = row_options or self.options
        contrast = tuple(map(self._normalize_spaces, to_list(row.get("contrast"))))
        if isinstance(row.get("right"), list):  # expected calls
            row = row | {"right": json.dumps(row["right"], ensure_ascii=False)}
        right, group = (cell_to_text(row.get(name)).strip() for name in ("right", "group"))
        if not group and "wrong" not in row and "answer_key" not in row:
            group = right
        if self.form == "raw" or (self.form == "auto" and "text" in row and options):
            if options is None:
                raise UserError("raw text needs options, of its own or from --options.")
            options, scenario = self._add_leading_spaces(text, options), RAW_TEXT
            if options[0].startswith(" "):  # the space is there once, whichever side has it
                text, contrast = text.rstrip(" "), tuple(prompt.rstrip(" ") for prompt in contrast)
        else:
            text, contrast = text.strip(), tuple(map(str.strip, contrast))
            options = (
                (row_options[0].strip() or row_options[0], row_options[1].strip() or row_options[1])
                if row_options
                else options
            )
        return Prompt(text, scenario, options and check_pair(options), group, contrast, (), right)

    def _normalize_spaces(self, cell: Any) -> str:
        """Return the cell's text with no-break spaces replaced, as they tokenize differently."""
        text = cell_to_text(cell)
        if self.exact or "\xa0" not in text:
            return text
        self.notes["No-break spaces are read as spaces; --exact keeps them."] = None
        return text.replace("\xa0", " ")

    def _add_leading_spaces(self, text: str, options: Pair) -> Pair:
        """Restore the space that a model emits before a word, which tables usually drop."""
        if self.exact or not _ENDS_WORD.search(text) or any(o[:1].isspace() for o in options):
            return options
        first, second = (
            f" {option}"
            if _STARTS_WORD.match(option) and not _INSIDE_NUMBER.search(f"{text[-2:]}\0{option}")
            else option
            for option in options
        )
        if (first, second) != options:
            self.notes["Options that follow a word get a space; --exact adds none."] = None
        return first, second


def _parse_row_options(row: dict[str, Any]) -> Pair | None:
    if "option_a" in row or "option_b" in row:
        options = [row.get("option_a"), row.get("option_b")]
    elif "wrong" in row:
        options = [row.get("right"), row["wrong"]]
    elif "options" in row:
        options = _parse_list_cell(row["options"])
    else:
        return None
    texts = [text.rstrip(" \xa0") or text for text in map(cell_to_text, options)]
    if len(texts) != 2 or not all(texts):
        raise UserError("give two options: `option_a` and `option_b`, `right` and `wrong`, or `options` as A|B.")
    return texts[0], texts[1]


def _parse_list_cell(cell: Any) -> list[Any]:
    """Parse a list, "A|B", or a Python list literal as a data frame writes it."""
    if isinstance(cell, list):
        return cell
    text = cell_to_text(cell)
    if "|" in text or not text.strip().startswith("["):
        prefix = " " * text.startswith(" ")
        return [prefix + item.strip(" ") for item in text.split("|")]
    try:
        return to_list(ast.literal_eval(text.strip()[:5000]))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return []
