"""Span attributes whose dotted keys spell nested lists, such as `llm.input_messages.0.message.role`."""

from explorer.datasets.traces.record import JsonObject
from explorer.errors import UserError

INCOMPLETE_SPAN = (
    "a model call's span lacks some of its attributes. Record it again with a higher OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT."
)


def collect_items(attributes: JsonObject, prefix: str) -> list[JsonObject]:
    """Return the items under `prefix`.N in order, each keyed by the rest of its attribute names."""
    items: dict[str, JsonObject] = {}
    for key, value in attributes.items():
        index, _, rest = key.removeprefix(f"{prefix}.").partition(".")
        if key.startswith(f"{prefix}.") and index.isdecimal():
            items.setdefault(index, {})[rest] = value
    indices = list(map(str, range(len(items))))
    if items.keys() != set(indices):
        raise UserError(INCOMPLETE_SPAN)
    return [items[index] for index in indices]
