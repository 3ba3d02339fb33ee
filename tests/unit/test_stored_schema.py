"""The names in a session file never change, and those of a later release are not misread."""

import ast
import inspect
import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from typing import Literal

import msgspec
import pytest

from explorer.errors import UserError
from explorer.session import codec
from explorer.session.recall import restore_snapshot
from explorer.session.store import SessionReader
from tests.scripts.stored_schema import (
    SNAPSHOT_PATH,
    build_schema,
    compare_schemas,
    describe_types,
    get_root_types,
    read_snapshot,
)
from tests.support.drivers import read_steps

ALL_KINDS = SNAPSHOT_PATH.with_name("version-2-all-kinds.session")


def test_no_stored_name_tag_type_or_default_has_changed():
    breaking_changes, _ = compare_schemas(read_snapshot(), build_schema())
    assert breaking_changes == []


def test_every_addition_is_in_the_snapshot():
    _, additions = compare_schemas(read_snapshot(), build_schema())
    assert additions == [], "Accept these with `make schema`."


_FACTOR, _MODE = ("factor", float, 0.0), ("mode", Literal["a", "b"], "a")


def describe_record(fields=(_FACTOR, _MODE), name="Scale", tag="Scale"):
    record_type = msgspec.defstruct(name, fields, tag=tag)
    return describe_types({"changes": tuple[record_type | None, ...]})[0]


@pytest.mark.parametrize(
    "change",
    [
        {"tag": "Multiply"},
        {"fields": [_MODE]},
        {"fields": [("multiplier", float, 0.0), _MODE]},
        {"fields": [("factor", float, 1.0), _MODE]},
        {"fields": [("factor", float), _MODE]},
        {"fields": [("factor", int, 0.0), _MODE]},
        {"fields": [_FACTOR, ("mode", Literal["a", "c"], "a")]},
        {"fields": [("offset", float), _FACTOR, _MODE]},
    ],
    ids=["tag", "removed", "renamed", "default", "no default", "type", "value", "new required"],
)
def test_the_comparison_finds_a_breaking_change(change):
    assert compare_schemas(describe_record(), describe_record(**change))[0]


def test_the_comparison_allows_python_renames_and_optional_fields():
    renamed = [("multiplier", float, msgspec.field(default=0.0, name="factor")), _MODE]
    assert compare_schemas(describe_record(), describe_record(renamed, "Multiply")) == ([], [])
    extended = describe_record([_FACTOR, _MODE, ("offset", float, 0.0)])
    additions = ["Scale gained `offset = 0.0`", "Scale gained `offset: float`"]
    assert compare_schemas(describe_record(), extended) == ([], additions)


@pytest.fixture
def edit_session(tmp_path):
    """Return a function that copies ALL_KINDS and edits one JSON blob of the step with a note."""

    def edit_session(select_name, old_text, new_text):
        path = shutil.copy(ALL_KINDS, tmp_path / "later.session")
        with closing(sqlite3.connect(path)) as connection, connection:
            query = "SELECT number, parts FROM steps WHERE note != ''"
            number, listing = connection.execute(query).fetchone()
            old_name = select_name(json.loads(listing))
            query = "SELECT data FROM blobs WHERE name = ?"
            text = zlib.decompress(connection.execute(query, (old_name,)).fetchone()[0]).decode()
            assert old_text in text
            name, blobs = codec.encode_value(json.loads(text.replace(old_text, new_text, 1)))
            row = (name, number, codec.compress_blob(blobs[name]))
            connection.execute("INSERT INTO blobs VALUES (?, ?, ?)", row)
            query = "UPDATE steps SET parts = ? WHERE number = ?"
            connection.execute(query, (listing.replace(old_name, name), number))
        return path, number

    return edit_session


@pytest.mark.parametrize("new_text", ['"type":"Scale","offset":3', '"type":"Clamp"'])
def test_an_intervention_of_a_later_release_is_refused(edit_session, new_text):
    path, number = edit_session(lambda parts: parts["moment"], '"type":"Scale"', new_text)
    with closing(SessionReader(path)) as session:
        with pytest.raises(UserError, match=r"(offset|Clamp).*Upgrade Decision Explorer"):
            session.read_step(number)
        with pytest.raises(UserError, match="Upgrade Decision Explorer"):
            restore_snapshot(session, number + 1, session.read_step(number + 1).snapshot)


def test_a_result_whose_query_has_an_unknown_field_is_left_out(edit_session):
    def select_lens_query(parts):
        return [query for kind, query, _ in parts["results"] if kind == "lens"][-1]

    path, number = edit_session(select_lens_query, '{"run"', '{"metric":"kl","run"')
    step = read_steps(path)[number]
    assert step.lost == ("lens",) and step.snapshot.lens is None
    assert step.snapshot.baseline is not None


def test_an_unknown_display_setting_is_ignored(edit_session):
    path, number = edit_session(lambda parts: parts["display"], "{", '{"zoom":2,')
    assert read_steps(path)[number].snapshot.display == read_steps(ALL_KINDS)[number].snapshot.display


def test_every_stored_field_and_tag_is_named_explicitly():
    _, record_types = describe_types(get_root_types())
    implicit_names = []
    for record_type in {base for cls in record_types.values() for base in cls.__mro__}:
        if not record_type.__module__.startswith("explorer."):
            continue
        (definition,) = ast.parse(inspect.getsource(record_type)).body
        tags = [keyword.value for keyword in definition.keywords if keyword.arg == "tag"]
        if record_type.__struct_config__.tag and not (tags and isinstance(tags[0].value, str)):
            implicit_names.append(f"the tag of {record_type.__name__}")
        for node in definition.body:
            if isinstance(node, ast.AnnAssign) and node.target.id in record_type.__struct_fields__:
                keywords = getattr(node.value, "keywords", ())
                if not any(keyword.arg == "name" for keyword in keywords):
                    implicit_names.append(f"{record_type.__name__}.{node.target.id}")
    assert implicit_names == [], 'Declare these with field(name="...") or tag="...".'
