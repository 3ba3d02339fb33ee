"""Removing credentials from a call before it is written."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

REDACTED = "[redacted]"

# These two match a field's name in lower case, without separators.
_CREDENTIAL_FIELD = re.compile(
    r"(?:(?:api|access|secret|private|subscription|account|license|embedding|^)keys?(?:id)?|secrets?|password|passwd"
    r"|passphrase|token|credentials?|authorization|authentication|^auth|^bearer|^jwt|cookies?|headers"
    r"|connectionstring|serverurl|baseurl|apibase)$"
)
_VOCABULARY_FIELD = re.compile(r"(?:bos|eos|pad|unk|sep|stop|start|end|decoded)token$")
# The value of such a field may be an ordinary part of the conversation too, where it must stay.
_AMBIGUOUS_FIELD = re.compile(r"(?:^keys?|url|base)$", re.IGNORECASE)
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|passw|cookie|credential|jwt|^sig|^code$", re.IGNORECASE)
_SCHEMA_FIELDS = {"input_schema", "output_schema", "schema", "json_schema", "guided_json"}
_CREDENTIAL_IN_ERROR = re.compile(
    r"""
    \b(?:https?|wss?)://[^\s"'<>]+
    | (?<=\b(?:GET|PUT)\ )/\S* | (?<=\bPOST\ )/[^\s"'<>)]*
    | \b(?:sk|pk|rk|hf|gsk|xai)[-_][\w*.-]{6,}
    | (?P<label>
        \bBearer\ +
        | (?:api[-_\ ]?key|(?:access|auth|refresh)[-_]?token|secret|password|authorization)
          (?:\ provided)?\\?["']?\ ?[:=]\ ?\\?["']?(?:(?:Bearer|Basic)\ +)?
      ) [^\s"'\\&,;<>]+
    """,
    re.IGNORECASE | re.VERBOSE,
)


def list_secrets(fields: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield the credentials in `fields`, which are a request's headers and query parameters."""
    for name, value in fields:
        if not _CREDENTIAL_HEADER.search(name):
            continue
        scheme, _, credential = value.strip().rpartition(" ")
        if "cookie" in name.lower():
            yield from (pair.partition("=")[2] for pair in value.split(";"))
        else:
            yield credential
        if scheme.lower() == "basic":
            with suppress(ValueError):
                yield b64decode(credential).decode().partition(":")[2]


def redact_call(call: dict[str, Any], secrets: Iterable[str]) -> dict[str, Any]:
    """Return `call` without its credential fields, and without `secrets` or those fields' values.

    The conversation and the tools' schemas are the model's input, so no field of theirs is
    redacted, and a placeholder such as the key "EMPTY" is replaced only in the error.
    """
    found = set(secrets)
    call = _redact_fields(call, found)
    longest_first = sorted(filter(None, found), key=len, reverse=True)
    keys = [secret for secret in longest_first if _is_distinctive(secret)]
    placeholders = "|".join(re.escape(secret) for secret in longest_first if not _is_distinctive(secret))

    def redact_text(text: str) -> str:
        for key in keys:
            text = text.replace(key, REDACTED)
        return text

    def redact_error(text: str) -> str:
        text = _CREDENTIAL_IN_ERROR.sub(lambda match: (match["label"] or "") + REDACTED, text)
        return re.sub(rf"(?<![\w\[])(?:{placeholders})(?!\w)", REDACTED, text) if placeholders else text

    call = _map_strings(call, redact_text, include_keys=True) if keys else call
    for holder in (call, call["response"]):
        if holder and holder.get("error"):
            holder["error"] = _map_strings(holder["error"], redact_error, include_keys=False)
    return call


def _is_distinctive(secret: str) -> bool:
    """Return whether `secret` is unlikely to occur in a conversation by coincidence."""
    is_mixed = any(map(str.isdigit, secret)) and any(map(str.isalpha, secret))
    return len(secret) >= (8 if is_mixed else 16)


def _redact_fields(value: Any, found: set[str]) -> Any:
    """Return a copy of `value` with its credential fields redacted, and add their values to `found`."""
    if isinstance(value, list):
        return [_redact_fields(item, found) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {}
    for key, item in value.items():
        if not item or not isinstance(item, str | list | dict) or _is_model_text(value, key):
            copy[key] = item
        elif _is_credential_field(value, key):
            copy[key] = REDACTED
            if not _AMBIGUOUS_FIELD.search(key):
                found.update(_list_field_secrets(item))
        else:
            copy[key] = _redact_fields(item, found)
    return copy


def _is_model_text(parent: dict[str, Any], key: str) -> bool:
    """Return whether `parent[key]` is a schema, a call's arguments, a tool's result or a token."""
    kind = str(parent.get("type"))
    return (
        key in _SCHEMA_FIELDS
        or (key == "properties" and kind == "object")
        or (key in ("parameters", "arguments", "input", "input_examples") and "name" in parent)
        or (key in ("content", "output") and (parent.get("role") == "tool" or kind.endswith(("_result", "_output"))))
        or (key == "token" and not parent.keys().isdisjoint(("logprob", "prob")))
    )


def _is_credential_field(parent: dict[str, Any], key: str) -> bool:
    name = re.sub(r"[-_ .]", "", key.lower())
    is_mcp_url = name == "url" and parent.get("type") == "url" and "name" in parent
    return is_mcp_url or bool(_CREDENTIAL_FIELD.search(name) and not _VOCABULARY_FIELD.search(name))


def _list_field_secrets(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.removeprefix("Bearer ")
    elif isinstance(value, list):
        for item in value:
            yield from _list_field_secrets(item)
    elif isinstance(value, dict):  # such as headers, of which only some are secret
        yield from list_secrets((key, item) for key, item in value.items() if isinstance(item, str))


def _map_strings(value: Any, function: Callable[[str], str], include_keys: bool) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, list):
        return [_map_strings(item, function, include_keys) for item in value]
    if isinstance(value, dict):
        return {
            function(key) if include_keys else key: _map_strings(item, function, include_keys)
            for key, item in value.items()
        }
    return value
