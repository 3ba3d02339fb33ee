"""A call's name and values are read as the model wrote them, typed by the tool's schema."""

import pytest

from explorer.core.scenario import Scenario, Tool
from tests.support.scripted import run_scripted_conversation
from tests.support.templates import format_call, get_template


def run_call(family, reply, name="echo", parameters=None):
    """Return the arguments with which the tool `name` ran."""
    calls = []
    tool = Tool(name, "python", description="Echo.", parameters=parameters or {})
    scenario = Scenario(style="native", options=("<call>", "*"), tools=(tool,), reasoning=False)
    functions = {name: lambda **arguments: calls.append(arguments)}
    run_scripted_conversation(get_template(family), reply, "Done.", scenario=scenario, functions=functions)
    return calls


STRING, NUMBER, NULL = ({"type": name} for name in ("string", "number", "null"))


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("    if x:\n        y\n", STRING, "    if x:\n        y\n"),
        ("\nsecond line", STRING, "\nsecond line"),
        ("", STRING, ""),
        ("a <think>b</think> c", STRING, "a <think>b</think> c"),
        ("<function=x>\n</function>", STRING, "<function=x>\n</function>"),
        ("3.10", {"anyOf": [STRING, NULL]}, "3.10"),
        ("3", {"anyOf": [STRING, NULL]}, "3"),
        ("null", {"anyOf": [STRING, NULL]}, None),
        ("3.10", {"oneOf": [STRING, NUMBER]}, "3.10"),
        ("3.1", {"type": ["string", "number"]}, 3.1),
        ("3.10", {"anyOf": [NUMBER, NULL]}, 3.1),
        ("3", {"enum": ["3", "4"]}, "3"),
        ("3", {"$ref": "#/$defs/Version"}, "3"),
        ("True", {"type": "boolean"}, True),
        ('["a"]', {"type": "array"}, ["a"]),
        ("007", {}, "007"),
    ],
)
def test_qwen3_coder_values(text, schema, expected):
    parameter = f"<parameter=v>\n{text}\n</parameter>"
    reply = f"<tool_call>\n<function=echo>\n{parameter}\n</function>\n</tool_call>"
    parameters = {"type": "object", "properties": {"v": schema}, "$defs": {"Version": STRING}}
    assert repr(run_call("qwen3_coder", reply, parameters=parameters)) == repr([{"v": expected}])


@pytest.mark.parametrize("name", ["port:wind", "port/get-wind.v2"])
@pytest.mark.parametrize(
    "family",
    "qwen3 qwen3_coder glm4moe gemma4 gptoss inkling muse_spark lfm2 olmo3_instruct minicpm5 "  # noqa: SIM905
    "mistral_large_4 mistral_nemo llama3_1 deepseekv4_1_flash".split(),
)
def test_names_and_values_are_whole_in_each_notation(family, name):
    text = " a <think>b</think> c"
    reply = format_call(family).replace("echo", name).replace("a, ", f"{text}, ").replace("times", "max-n")
    parameters = {"type": "object", "properties": {"text": STRING, "max-n": NUMBER}}
    assert run_call(family, reply, name, parameters) == [{"text": f'{text}, "b"', "max-n": 2}]
