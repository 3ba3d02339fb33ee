"""The snapshot of every name, tag, type and default in a session file: `make schema`.

A schema maps each record's label to its entries, such as `place<Node>` or `factor = 0.0`. An entry
whose value is a record maps to that record's label. Schemas are compared by following entries from
the root, so the labels, which are Python class names, are free to change.
"""

import json
import sys
from pathlib import Path

import msgspec
import numpy as np
from msgspec import inspect

from explorer.core.model import ModelInfo
from explorer.core.units import KINDS
from explorer.registry import QUERY_TYPES
from explorer.session.codec import ArrayReference
from explorer.session.parts import StepManifest
from explorer.views.registry import VIEWS
from explorer.workspace.records import Branch, Display, UndoState

SNAPSHOT_PATH = Path(__file__).parents[1] / "data" / "stored-schema.json"
ROOT = "(file)"

_REQUIRED = " is required"


def get_root_types():
    """Return the type of each kind of JSON value in a session file."""
    types = {"parts": StepManifest, "array": ArrayReference, "model": ModelInfo}
    types |= {"moment": UndoState, "display": Display, "branch": Branch}
    for kind, query_type in QUERY_TYPES.items():
        types |= {f"{kind} query": query_type, f"{kind} answer": query_type.get_result_type()}
    return types


def describe_types(root_types):
    """Return the schema of `root_types`, and the class of each record by its label."""
    schema, labels = {ROOT: {}}, {}

    def describe_type(path, info):
        match info:
            case inspect.StructType():
                tag = "" if info.tag is None else f"<{info.tag_field}={info.tag}>"
                yield f"{path}{tag}: {'array' if info.array_like else 'object'}", add_record(info)
            case inspect.UnionType():
                for member in info.types:
                    yield from describe_type(path, member)
            case inspect.TupleType():
                for index, item in enumerate(info.item_types):
                    yield from describe_type(f"{path}[{index}/{len(info.item_types)}]", item)
            case inspect.CollectionType():
                yield from describe_type(f"{path}[]", info.item_type)
            case inspect.DictType():
                yield from describe_type(f"{path}{{}}", info.value_type)
            case inspect.LiteralType():
                yield from ((f"{path}: {value!r}", None) for value in info.values)
            case inspect.EnumType():
                yield from ((f"{path}: {member.value!r}", None) for member in info.cls)
            case inspect.CustomType(cls=np.ndarray):
                yield f"{path}: ndarray", None
            case _:
                assert not hasattr(info, "cls"), f"{path}: store {info.cls} as a Record"
                yield f"{path}: {type(info).__name__.removesuffix('Type').lower()}", None

    def add_record(info):
        if info.cls not in labels:
            name = info.cls.__name__
            labels[info.cls] = f"{info.cls.__module__}.{name}" if name in schema else name
            entries = schema[labels[info.cls]] = {}
            for field in info.fields:
                entries |= describe_type(field.encode_name, field.type)
                entries[field.encode_name + _describe_default(field)] = None
        return labels[info.cls]

    for name, info in zip(root_types, inspect.multi_type_info(root_types.values()), strict=True):
        schema[ROOT] |= describe_type(name, info)
    return schema, {label: record_type for record_type, label in labels.items()}


def _describe_default(field):
    """Files omit a field that is at its default, so the default is a part of the format."""
    if field.required:
        return _REQUIRED
    has_factory = field.default_factory is not msgspec.NODEFAULT
    default = field.default_factory() if has_factory else field.default
    return f" = {msgspec.json.encode(default).decode()}"


def build_schema():
    schema, _ = describe_types(get_root_types())
    # `Layout.counts` is stored in the order of KINDS, and `Display.views` holds views' names.
    schema[ROOT] |= {f"unit kind {index}: {kind.value}": None for index, kind in enumerate(KINDS)}
    schema[ROOT] |= {f"view of {view.pane}: {view.name}": None for view in VIEWS}
    return schema


def compare_schemas(old, new):
    """Return the changes from `old` to `new` that break existing files, and the additions."""
    breaking_changes, additions = [], []
    label_pairs = [(ROOT, ROOT)]
    for old_label, new_label in label_pairs:
        old_entries, new_entries = old[old_label], new[new_label]
        for entry, old_target in old_entries.items():
            if entry not in new_entries:
                if not entry.endswith(_REQUIRED):  # a required field may gain a default
                    breaking_changes.append(f"{old_label} lost `{entry}`")
            elif old_target and (old_target, new_entries[entry]) not in label_pairs:
                label_pairs.append((old_target, new_entries[entry]))
        for entry in sorted(new_entries.keys() - old_entries.keys()):
            changes = breaking_changes if entry.endswith(_REQUIRED) else additions
            changes.append(f"{new_label} gained `{entry}`")
    return breaking_changes, additions


def read_snapshot():
    return json.loads(SNAPSHOT_PATH.read_text())


def accept_additions():
    schema = build_schema()
    breaking_changes, additions = compare_schemas(read_snapshot(), schema)
    if breaking_changes:
        sys.exit("\n".join(["These changes break stored sessions:", *breaking_changes]))
    SNAPSHOT_PATH.write_text(json.dumps(schema, indent=1, sort_keys=True) + "\n")
    print(*additions or ["No additions."], sep="\n")


if __name__ == "__main__":
    accept_additions()
