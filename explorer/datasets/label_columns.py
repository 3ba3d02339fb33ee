"""Finding the columns that hold labels: calls as objects, and those not mapped to a field."""

from collections.abc import Sequence
from typing import Any

from explorer.agent.labels import get_call_expectation, get_expected_option, get_prompt_options, match_label
from explorer.core.scenario import Prompt
from explorer.datasets.columns import LABEL_FIELDS, ColumnMapper
from explorer.datasets.objects import to_list
from explorer.errors import UserError


def has_labels(value: Any, columns: ColumnMapper) -> bool:
    """Return whether the JSON `value`, or a row in it or in its `data`, has a label's column."""
    rows = [*to_list(value), *(to_list(value.get("data")) if isinstance(value, dict) else ())]
    return any(columns.get_field(key) in LABEL_FIELDS for row in rows if isinstance(row, dict) for key in row)


def wrap_call_labels(value: Any, columns: ColumnMapper, prefix: str = "") -> Any:
    """Return the JSON `value` with each expected call's object in a list, so that it stays one cell."""
    if isinstance(value, list):
        return [wrap_call_labels(row, columns) if isinstance(row, dict) else row for row in value]
    if not isinstance(value, dict):
        return value

    def wrap_cell(column: str, cell: Any) -> Any:
        if columns.get_field(column) != "right":
            return wrap_call_labels(cell, columns, f"{column}.")
        return [cell] if isinstance(cell, dict) and cell.keys() & {"name", "function", "arguments"} else cell

    return {key: wrap_cell(prefix + key, cell) for key, cell in value.items()}


def find_unread_labels(rows: Sequence[tuple[Prompt, dict[str, Any]]], columns: ColumnMapper) -> tuple[str, ...]:
    """Return the unused columns that name an option in a row that has no expected option.

    Each of `rows` is a prompt and its cells, by column name. Raise `UserError` if such a column
    could fill `right`, which another column fills.
    """
    if columns.is_chosen("right"):
        return ()
    unread_columns = dict.fromkeys(
        column
        for prompt, cells in rows
        if cells.keys() - columns.used.keys() and not (get_expected_option(prompt) or get_call_expectation(prompt))
        for column, cell in cells.items()
        if column not in columns.used and _is_option(cell, prompt)
    )
    used_column = next((name for name, field in columns.used.items() if field == "right"), None)
    for column in unread_columns:
        if used_column and columns.get_field(column) == "right":
            raise UserError(
                f"`{used_column}` is read as the right option, but `{column}` names one where it "
                f"does not. Choose with --column right={column}."
            )
    return tuple(unread_columns)


def _is_option(cell: Any, prompt: Prompt) -> bool:
    """Numbers are not compared, since an id or a score may equal a numeric option by chance."""
    label = next(iter(to_list(cell)), None)
    names = (*get_prompt_options(prompt), *(tool.name for tool in prompt.scenario.tools))
    if isinstance(label, str) and get_call_expectation(prompt.replace_fields(expected="", group=label)):
        return True
    return isinstance(label, str | bool) and match_label(str(label), names) is not None
