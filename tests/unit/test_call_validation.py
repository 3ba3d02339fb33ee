"""Why a tool call is malformed, unknown or in violation of its schema."""

import pytest

from explorer.agent.call_validation import (
    UnusableSchemaError,
    diagnose_unparsed_call,
    find_call_error,
    find_unmarked_call,
)
from explorer.core.scenario import Tool, ToolCall

SCHEMA = {
    "type": "object",
    "properties": {"env": {"$ref": "#/$defs/env"}, "ports": {"type": "array", "items": {"type": "integer"}}},
    "required": ["env"],
    "$defs": {"env": {"enum": ["staging", "production"]}},
}
TOOLS = (Tool("restart", "user", parameters=SCHEMA), Tool("ping", "user"))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("restart", '{"env": "staging", "extra": 1}', "None"),
        ("ping", "{}", "None"),
        ("restart", '{"env": "preprod"}', "invalid arguments: env: 'preprod' is not one of ['staging', 'production']"),
        ("restart", "{}", "invalid arguments: 'env' is a required property"),
        ("restart", '{"env": "staging", "ports": [1, "2"]}', "invalid arguments: ports.1: '2' is not of type"),
        ("reboot", "{}", "unknown tool: no tool is named reboot"),
        ("restart", '{"env": ', "malformed call: the arguments of restart are not JSON: Expecting value at"),
        ("restart", '"staging"', "malformed call: the arguments of restart are not a JSON object"),
    ],
)
def test_call_errors(name, arguments, expected):
    assert str(find_call_error(ToolCall(name, arguments), TOOLS)).startswith(expected)


@pytest.mark.parametrize("schema", [{"type": "dict"}, {"required": 3}, {"$ref": "missing.json"}])
def test_an_unusable_schema_is_not_the_calls_error(schema):
    call, tools = ToolCall("ping", "{}"), [Tool("ping", "user", parameters=schema)]
    assert find_call_error(call, tools) is None
    with pytest.raises(UnusableSchemaError, match="the schema of ping cannot be applied"):
        find_call_error(call, tools, strict=True)


def test_a_reference_to_another_document_is_not_retrieved(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"required": ["env"]}')
    tools = [Tool("ping", "user", parameters={"$ref": path.as_uri()})]
    with pytest.raises(UnusableSchemaError, match="Unresolvable"):
        find_call_error(ToolCall("ping", "{}"), tools, strict=True)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('<tool_call>\n{"name": "ping" "arguments": {}}', "it is not JSON: Expecting ',' delimiter at character 17"),
        ('<tool_call>{"arguments": {}}</tool_call>', "it has no `name`"),
        ("<tool_call>ping</tool_call>", "it does not follow the model's call notation"),
    ],
)
def test_unparsed_calls(text, reason):
    assert diagnose_unparsed_call(text).reason == reason


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "restart", "arguments": {"env": "staging"}}',
        'Sure.\n```json\n{\n  "name": "reboot",\n  "arguments": {}\n}\n```',
        '<code>\nrestart(env="staging")\n</code>',
        '<restart env="staging"/>',
        'Action: restart {"env": "staging"}',
        "restart env=staging",
        "ping\n</tool_call>",
        'I will run `restart(env="staging")`.',
    ],
)
def test_a_call_without_its_marker_is_found(text):
    assert find_unmarked_call(text, TOOLS) is not None


@pytest.mark.parametrize(
    "text",
    [
        "restart is safe (and cheap).",
        'I ran restart(env="staging"), and it worked.',
        "The tools:\n- restart: restarts a service\n- ping(): pings it",
        '{"name": "Ada", "action": "restarted"}',
    ],
)
def test_a_mention_of_a_tool_is_no_call(text):
    assert find_unmarked_call(text, TOOLS) is None
