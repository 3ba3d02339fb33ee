"""The settings of a logged request that shape its prompt, and those that cannot be applied."""

from dataclasses import dataclass, field
from typing import Any

from explorer.datasets.objects import get_first_value, normalize_fields, parse_embedded_json
from explorer.errors import UserError

SETTINGS_NOT_APPLIED = "These settings of the request are not applied: {}."

_NESTING_KEYS = ("extra_body", "config", "generation_config", "inference_config", "tool_config")
_VARIABLE_KEYS = ("reasoning_effort", "enable_thinking", "documents")
_SWITCH_KEYS = ("think", "thinking", "thinking_config", "reasoning")
APPLIED_KEYS = (
    *_VARIABLE_KEYS,
    *_SWITCH_KEYS,
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt", "verbatim"),
)
# The settings that change a server's prompt or reply, with the values at which they do not.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "chat_template": (),
    "add_special_tokens": (False,),
    "truncate_prompt_tokens": (),
    "truncation": ("disabled",),
    "tool_choice": ("auto", {"type": "auto"}, {"auto": {}}),
    "function_call": ("auto",),
    "function_calling_config": ({"mode": "AUTO"},),
    "response_format": ({"type": "text"},),
    "response_schema": (),
    "response_json_schema": (),
    "structured_outputs": (),
    "format": ("",),
    "logit_bias": ({},),
    "stop": ([],),
    "stop_sequences": ([],),
    "temperature": (0,),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
}


@dataclass(frozen=True)
class RequestSettings:
    """Compared only by what shapes the prompt."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning: bool | None = None  # a provider's own switch, which stands for the template's
    verbatim: bool = True
    unapplied: tuple[str, ...] = field(default=(), compare=False)


def flatten_settings(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the request `entry` with the settings that SDKs nest moved to the top level."""
    nested: dict[str, Any] = {}
    for key in _NESTING_KEYS:
        if isinstance(entry.get(key), dict):
            nested |= flatten_settings(normalize_fields(entry[key]))
    return nested | entry


def select_settings(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a trace's invocation `parameters` that are settings of a request."""
    keys = {*APPLIED_KEYS, *_NEUTRAL_VALUES, *_NESTING_KEYS, "max_tokens", "previous_response_id"}
    return {key: value for key, value in normalize_fields(parameters).items() if key in keys}


def read_settings(request: dict[str, Any]) -> RequestSettings:
    """Return the settings of a flattened `request`."""
    kwargs = parse_embedded_json(request.get("chat_template_kwargs", {}), "the `chat_template_kwargs`")
    if not isinstance(kwargs, dict):
        raise UserError("`chat_template_kwargs` is not an object.")
    variables = {key: request[key] for key in _VARIABLE_KEYS if key in request}
    if request.get("tools") == [] and "messages" in request:  # some templates test for None
        variables["tools"] = []
    reasoning = None
    switch = get_first_value(request, _SWITCH_KEYS)
    match normalize_fields(switch) if isinstance(switch, dict) else switch:
        case bool(enabled) | {"enabled": bool(enabled)}:
            reasoning = enabled
        case {"effort": str(effort)} | {"thinking_level": str(effort)}:
            variables["reasoning_effort"] = effort.lower()
        case "low" | "medium" | "high":
            variables["reasoning_effort"] = switch
        case {"type": str(mode)}:
            reasoning = mode != "disabled"
        case {"thinking_budget": int(budget)}:
            reasoning = budget != 0
    options = request.get("options")  # Ollama's decoding settings, or a data set's options
    settings = (normalize_fields(options) if isinstance(options, dict) else {}) | request
    unapplied = [k for k, v in _NEUTRAL_VALUES.items() if k in settings and settings[k] not in v]
    verbatim = request.get("verbatim") is not False
    return RequestSettings(variables | kwargs, reasoning, verbatim, tuple(unapplied))


def continues_last_message(request: dict[str, Any]) -> bool:
    """Return whether a final assistant message of the flattened `request` is a prefill."""
    if "continue_final_message" in request:
        return bool(request["continue_final_message"])
    is_claude = "claude" in str(request.get("model", request.get("model_id"))).lower()
    return "anthropic_version" in request or (is_claude and "max_tokens" in request)
