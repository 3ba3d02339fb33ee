"""Convert the layouts of published data sets to the fields text, right and wrong."""

from typing import Any

from explorer.core.scenario import EVERY_OTHER
from explorer.datasets.columns import normalize_column_name
from explorer.datasets.tables import cell_to_text
from explorer.errors import UserError

# In these sets a column called `prompt` holds text to continue.
_RAW_TEXT_MARKERS = ("target_true", "counterfactual.")


def normalize_row(extracted: dict[str, tuple[str, Any]]) -> dict[str, Any]:
    """Return the row's non-empty fields, converted from any published layout."""
    row = {field: cell for field, (_, cell) in extracted.items() if _is_filled(cell)}
    names = " ".join(normalize_column_name(column) for column, _ in extracted.values())
    if "prompt" in row and any(marker in names for marker in _RAW_TEXT_MARKERS):
        row["text"] = row.pop("prompt")
    if "subject" in row:  # CounterFact
        row["text"] = cell_to_text(row.get("text")).replace("{}", cell_to_text(row["subject"]))
    if "two_prefix_word" in names and "right" in row:  # BLiMP, where the beginnings differ
        row.setdefault("wrong", EVERY_OTHER)
    if "good" in row and not row.keys() & {"text", "prompt"}:
        row |= _split_at_divergence(cell_to_text(row["good"]), cell_to_text(row.get("bad")))
    if "answer_key" in row and isinstance(row.get("options"), list):  # MIB
        row["right"] = _resolve_answer_key(row["options"], row["answer_key"])
        if "contrast_key" in row:
            row["wrong"] = _resolve_answer_key(row.pop("options"), row["contrast_key"])
    return row


def get_alpaca_input(cells: dict[str, Any], prompt_column: str) -> tuple[str, str] | None:
    """Return the name and text of the `input` column that completes an Alpaca `instruction`."""
    if normalize_column_name(prompt_column) != "instruction":
        return None
    columns = {normalize_column_name(column): column for column in cells}
    for name in ("system", "history"):
        if name in columns and _is_filled(cell := cells[columns[name]]) and cell != "[]":
            raise UserError(
                f"its `{name}` is part of the prompt. Give the row as `messages`, or ignore that "
                "column with --column prompt=instruction."
            )
    return (columns["input"], cell_to_text(cells[columns["input"]])) if "input" in columns else None


def _is_filled(cell: Any) -> bool:
    return cell is not None and cell != [] and bool(str(cell).strip())


def _split_at_divergence(good: str, bad: str) -> dict[str, str]:
    first, second = good.split(), bad.split()
    prefix_length = next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
    if not prefix_length:
        raise UserError("the two sentences must begin alike and then differ in a word.")
    return {
        "text": " ".join(first[:prefix_length]),
        "right": f" {first[prefix_length]}",
        "wrong": f" {second[prefix_length]}",
    }


def _resolve_answer_key(choices: list[Any], key: Any) -> Any:
    if isinstance(key, int) and 0 <= key < len(choices):
        return choices[key]
    if key not in choices:
        raise UserError(f"the answer key {key!r:.40} is none of the choices.")
    return key
