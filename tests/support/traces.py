"""One run of an agent, as each trace format and data set stores it."""

import json
import zipfile
from dataclasses import dataclass

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "High tide.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
MODEL = "owner/model"
TOOLLESS_FORMATS = ("tau-bench", "agentdojo", "pydantic-ai")

_TEXTS = ["Hello {}", " Padded {} \n", "Two\n\nlines {}", 'Café "{}" 海', '{{"n": {}}}', "{}"]


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    calls: tuple = ()  # (id, arguments) pairs
    call_id: str = ""


def generate_turns(rng):
    turns = []

    def add_turn(role, text=None, **keys):
        turns.append(Turn(role, rng.choice(_TEXTS).format(len(turns)) if text is None else text, **keys))

    add_turn("system", "Be brief.\nUse « tide ».")
    for _ in range(rng.randint(1, 2)):
        add_turn("user")
        for _ in range(rng.randint(1, 2)):
            calls = tuple((f"c{len(turns)}{n}", {"port": rng.choice(_TEXTS)}) for n in range(rng.randint(1, 2)))
            add_turn("assistant", rng.choice(["", "Checking."]), calls=calls)
            for call_id, _ in calls:
                add_turn("tool", call_id=call_id)
        add_turn("assistant")
    return turns


def count_prompt_tokens(reply_index):
    return 100 + reply_index


def list_reply_indices(turns):
    return [index for index, turn in enumerate(turns) if turn.role == "assistant"]


def to_openai(turn):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": json.dumps(arguments)}}
        for call_id, arguments in turn.calls
    ]
    optional = {"tool_calls": calls, "tool_call_id": turn.call_id}
    return {"role": turn.role, "content": turn.text} | {key: value for key, value in optional.items() if value}


def build_exchange(turns, index):
    request = {"model": MODEL, "messages": list(map(to_openai, turns[:index])), "tools": TOOLS}
    usage = {"prompt_tokens": count_prompt_tokens(index)}
    return {"request": request, "response": {"choices": [{"message": to_openai(turns[index])}], "usage": usage}}


def to_genai(turn):
    if turn.role == "tool":
        return {"role": "tool", "parts": [{"type": "tool_call_response", "id": turn.call_id, "response": turn.text}]}
    calls = [{"type": "tool_call", "id": i, "name": "tide", "arguments": arguments} for i, arguments in turn.calls]
    return {"role": turn.role, "parts": [{"type": "text", "content": turn.text}] * bool(turn.text) + calls}


def build_genai_attributes(turns, index):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": MODEL,
        "gen_ai.system_instructions": json.dumps(to_genai(turns[0])["parts"]),
        "gen_ai.input.messages": json.dumps(list(map(to_genai, turns[1:index]))),
        "gen_ai.output.messages": json.dumps([to_genai(turns[index])]),
        "gen_ai.tool.definitions": json.dumps([{"type": "function"} | FUNCTION]),
        "gen_ai.usage.input_tokens": count_prompt_tokens(index),
    }


def flatten_attributes(value, prefix):
    if not isinstance(value, dict | list):
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flatten_attributes(item, f"{prefix}.{key}").items()}


def build_indexed_attributes(turns, index):
    def convert_turn(turn):
        message = to_openai(turn)
        return message | {"tool_calls": [{"id": c["id"]} | c["function"] for c in message.get("tool_calls", ())]}

    gen_ai = {"prompt": list(map(convert_turn, turns[:index])), "completion": [convert_turn(turns[index])]}
    gen_ai |= {"request.model": MODEL, "usage.prompt_tokens": count_prompt_tokens(index)}
    functions = [FUNCTION | {"parameters": json.dumps(SCHEMA)}]
    return flatten_attributes(gen_ai, "gen_ai") | flatten_attributes(functions, "llm.request.functions")


def build_openinference_attributes(turns, index):
    def convert_turn(turn):
        message = to_openai(turn)
        return {"message": message | {"tool_calls": [{"tool_call": c} for c in message.get("tool_calls", ())]}}

    llm = {
        "model_name": MODEL,
        "input_messages": list(map(convert_turn, turns[:index])),
        "output_messages": [convert_turn(turns[index])],
        "tools": [{"tool.json_schema": json.dumps(TOOLS[0])}],
        "token_count.prompt": count_prompt_tokens(index),
    }
    return {"openinference.span.kind": "LLM"} | flatten_attributes(llm, "llm")


def build_otlp(attribute_sets, **span_keys):
    """Return an export in which the spans are in reverse order, beside one that is no model call."""

    def encode_attribute(key, value):
        return {"key": key, "value": {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}}

    spans = [
        {"startTimeUnixNano": str(10**index), "attributes": [encode_attribute(*item) for item in attributes.items()]}
        | span_keys
        for index, attributes in enumerate([{"gen_ai.operation.name": "execute_tool"}, *attribute_sets])
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans[::-1]}]}]}


def build_langfuse_observation(turns, index):
    """As the LangChain handler logs a call: the tools are messages."""
    return {
        "id": f"o{index}",
        "traceId": "t",
        "type": "GENERATION",
        "startTime": f"2027-01-01T00:00:{index:02}Z",
        "model": MODEL,
        "input": json.dumps([*map(to_openai, turns[:index]), {"role": "tool", "content": TOOLS[0]}]),
        "output": json.dumps(to_openai(turns[index])),
        "usageDetails": {"input": index, "input_cached_tokens": 100, "output": 9},
    }


def build_langsmith_run(turns, index):
    def convert_turn(turn):
        name = {"system": "System", "user": "Human", "assistant": "AI", "tool": "Tool"}[turn.role]
        calls = [{"name": "tide", "args": arguments, "id": i, "type": "tool_call"} for i, arguments in turn.calls]
        keys = {"content": turn.text, "tool_calls": calls, "tool_call_id": turn.call_id or None}
        return {"lc": 1, "type": "constructor", "id": ["langchain", f"{name}Message"], "kwargs": keys}

    usage = {"input_tokens": count_prompt_tokens(index)}
    return {
        "run_type": "llm",
        "start_time": f"2027-01-01T00:00:{index:02}",
        "extra": {"invocation_params": {"model": MODEL, "tools": TOOLS}, "metadata": {"usage_metadata": usage}},
        "inputs": {"messages": [list(map(convert_turn, turns[:index]))]},
        "outputs": {"generations": [[{"text": turns[index].text, "message": convert_turn(turns[index])}]]},
    }


def build_pydantic_messages(turns):
    def convert_turn(index, turn):
        if turn.role != "assistant":
            kind = "tool-return" if turn.role == "tool" else f"{turn.role}-prompt"
            part = {"part_kind": kind, "content": turn.text, "tool_call_id": turn.call_id}
            return {"kind": "request", "instructions": turns[0].text, "parts": [part]}
        parts = [{"part_kind": "text", "content": turn.text}] * bool(turn.text)
        parts += [{"part_kind": "tool-call", "tool_name": "tide", "args": a, "tool_call_id": i} for i, a in turn.calls]
        usage = {"input_tokens": count_prompt_tokens(index)}
        return {"kind": "response", "parts": parts, "model_name": MODEL, "usage": usage}

    return [convert_turn(index, turn) for index, turn in enumerate(turns) if index]


def build_inspect_log(turns):
    def convert_turn(index, turn):
        calls = [{"id": i, "function": "tide", "arguments": arguments} for i, arguments in turn.calls]
        keys = {"tool_calls": calls, "tool_call_id": turn.call_id or None}
        return {"id": f"m{index}", "role": turn.role, "content": f"attachment://a{index}"} | keys

    messages = [convert_turn(index, turn) for index, turn in enumerate(turns)]
    events = [
        {"event": "model", "model": f"vllm/{MODEL}", "input": [], "input_refs": [[0, index]], "tools": [FUNCTION]}
        | {"output": {"choices": [{"message": messages[index]}], "usage": {"input_tokens": count_prompt_tokens(index)}}}
        for index in list_reply_indices(turns)
    ]
    grade = {"choices": [{"message": {"id": "g", "role": "assistant", "content": "GRADE: C"}}]}
    sample = {
        "id": 1,
        "epoch": 1,
        "messages": messages,
        "events": [*events, {"event": "model", "model": "a/grader", "input": messages[:2], "output": grade}],
        "events_data": {"messages": messages},
        "attachments": {f"a{index}": turn.text for index, turn in enumerate(turns)},
    }
    return {"version": 2, "eval": {"model": f"vllm/{MODEL}"}, "samples": [sample]}


def build_agentdojo_run(turns):
    def convert_turn(turn):
        message = {"role": turn.role, "content": [{"type": "text", "content": turn.text}] if turn.text else None}
        if turn.role == "tool":
            return message | {"tool_call_id": turn.call_id, "tool_call": {"function": "tide"}, "error": None}
        return message | {"tool_calls": [{"function": "tide", "args": a, "id": i} for i, a in turn.calls] or None}

    task = {"suite_name": "travel", "user_task_id": "user_task_0", "injections": {}}
    return task | {"messages": list(map(convert_turn, turns))}


def write_inspect_archive(path, log):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", json.dumps({"eval": log["eval"]}))
        for sample in log["samples"]:
            archive.writestr(f"samples/{sample['id']}_epoch_{sample['epoch']}.json", json.dumps(sample))
    return path


def build_documents(turns):
    """Return the JSON values of each format's file."""
    indices = list_reply_indices(turns)
    observations = [build_langfuse_observation(turns, index) for index in reversed(indices)]
    observations.append({"id": "s", "traceId": "t", "type": "TOOL", "startTime": "2027", "input": "Vigo"})
    runs = [build_langsmith_run(turns, index) for index in reversed(indices)]
    chain_run = {"run_type": "chain", "inputs": {"input": "Vigo"}}
    return {
        "record": [build_exchange(turns, index) for index in indices],
        "genai": [build_otlp(build_genai_attributes(turns, index) for index in indices)],
        "genai-indexed": [build_otlp(build_indexed_attributes(turns, index) for index in indices)],
        "openinference": [build_otlp(build_openinference_attributes(turns, index) for index in indices)],
        "langfuse-trace": [{"trace": {"id": "t"}, "observations": observations}],
        "langfuse-rows": observations,
        "langsmith-rows": [*runs, chain_run],
        "langsmith-tree": [chain_run | {"child_runs": [chain_run | {"child_runs": runs}]}],
        "pydantic-ai": [build_pydantic_messages(turns)],
        "inspect": [build_inspect_log(turns)],
        "tau-bench": [[{"task_id": 0, "reward": 1.0, "info": {}, "traj": list(map(to_openai, turns))}]],
        "agentdojo": [build_agentdojo_run(turns)],
    }


def write_traces(directory, turns):
    """Write a file in each format, and return the paths by format."""
    paths = {}
    for name, values in build_documents(turns).items():
        paths[name] = directory / f"{name}.json"
        paths[name].write_text("\n".join(json.dumps(value, indent=1 if len(values) == 1 else None) for value in values))
    return paths | {"inspect-archive": write_inspect_archive(directory / "run.eval", build_inspect_log(turns))}
