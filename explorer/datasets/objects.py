"""Helpers for reading JSON written by other programs."""

import json
import re
from functools import lru_cache
from typing import Any

from explorer.errors import UserError

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_TOKEN_COUNT = re.compile(r"([1-9][0-9]{0,8})(\.0)?")
_INPUT_TOKEN_KEYS = (
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "cache_write_input_tokens",
)


def normalize_fields(value: Any) -> dict[str, Any]:
    """Return `value` with snake_case keys, and without the nulls that SDKs write."""
    if not isinstance(value, dict):
        raise UserError(f"{value!r:.40} stands where an object should.")
    return {to_snake_case(key): item for key, item in value.items() if item is not None}


@lru_cache(4096, typed=True)
def to_snake_case(key: Any) -> str:
    return _CAMEL_CASE_BOUNDARY.sub("_", str(key)).strip().lower()


def get_first_value(entry: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((entry[key] for key in keys if entry.get(key) not in (None, "", [])), None)


def to_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def parse_token_count(value: Any) -> int | None:
    """Return `value` as a positive integer. Libraries log 0 for an unknown count."""
    match = _TOKEN_COUNT.fullmatch(str(value)) if isinstance(value, str | int | float) else None
    return int(match[1]) if match else None


def read_prompt_token_count(entry: dict[str, Any]) -> int | None:
    """Return the length of the whole prompt according to the usage in a response, if it has one."""
    usage = get_first_value(entry, ("usage", "usage_metadata"))
    if not isinstance(usage, dict):
        return None
    counts = {key: parse_token_count(value) or 0 for key, value in normalize_fields(usage).items()}
    # Anthropic and Bedrock leave cached tokens out of `input_tokens`.
    input_count = sum(counts.get(key, 0) for key in _INPUT_TOKEN_KEYS)
    return counts.get("prompt_tokens") or counts.get("prompt_token_count") or input_count or None


def parse_embedded_json(value: Any, description: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise UserError(f"{description} are not JSON: {error}.") from error
