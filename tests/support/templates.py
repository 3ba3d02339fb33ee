"""The chat templates that trl ships, each on a small tokenizer, and what each model writes."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

_CONTROL = re.compile(
    r"<\|[^<>\s]+>|<\w+\|>|<｜[^<>｜]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|function_calls|assistant)>"
)
# Tokens of a family that its template does not mention.
_UNMENTIONED = {
    "llama3_[12]": "<|python_tag|><|eom_id|>",
    "phi4_mini": "<|tool_call|><|/tool_call|><|user|>",
    "lfm2": "<|tool_call_start|><|tool_call_end|>",
}

_THOUGHTS = {
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|>"),
    "gemma4|diffusion": ("<|channel>thought\n", "\n<channel|>"),
    "mistral_(large|medium)": ("[THINK]", "[/THINK]"),
    "deepseekv4|nemotron_3_(5|ultra)": ("<think>", "</think>"),
    "": ("<think>\n", "\n</think>\n\n"),
}
_ANSWERS = {
    "gptoss": "<|channel|>final<|message|>",
    "muse": " to=user<|message|>",
    "inkling": "<|content_text|>",
    "": "",
}
_JSON = '{"text": "a, \\"b\\"", "times": 2}'
_AS_TEXT = f'<tool_call>\n{{"name": "echo", "arguments": {_JSON}}}\n</tool_call>'
_CALLS = {
    "gptoss": f"<|channel|>commentary to=functions.echo <|constrain|>json<|message|>{_JSON}",
    "muse": ' to=echo<|message|><atem:function_calls>\n<atem:invoke name="echo">\n'
    '<atem:parameter name="text">a, "b"</atem:parameter>\n'
    '<atem:parameter name="times">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
    "inkling": f'echo<|content_invoke_tool_json|>{{"name":"echo","args":{_JSON}}}<|end_message|>',
    "gemma4|diffusion": '<|tool_call>call:echo{text:<|"|>a, "b"<|"|>,times:2}<tool_call|>',
    "llama3_1_v2": _AS_TEXT,
    "llama3_[12]": f'<|python_tag|>{{"name": "echo", "parameters": {_JSON}}}',
    "mistral_(large|medium)": f"[TOOL_CALLS]echo[ARGS]{_JSON}",
    "mistral_(7b|nemo)": f'[TOOL_CALLS][{{"name": "echo", "arguments": {_JSON}}}]',
    "phi4_mini": f'<|tool_call|>[{{"name": "echo", "arguments": {_JSON}}}]<|/tool_call|>',
    "lfm2": "<|tool_call_start|>[echo(text='a, \"b\"', times=2)]<|tool_call_end|>",
    "olmo3_instruct": '<function_calls>echo(text="a, \\"b\\"", times=2)</function_calls>',
    "glm|laguna": '<tool_call>echo<arg_key>text</arg_key><arg_value>a, "b"</arg_value>'
    "<arg_key>times</arg_key><arg_value>2</arg_value></tool_call>",
    "minicpm5": '<function name="echo"><param name="text">a, "b"</param><param name="times">2</param></function>',
    "deepseekv4": '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="echo">\n'
    '<｜DSML｜ parameter name="text" string="true">a, "b"</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="times" string="false">2</｜DSML｜ parameter>\n'
    "</｜DSML｜ invoke>\n</｜DSML｜ calls>",
    "qwen3_([568]|coder)|nemotron|lfm3|minicpmv": "<tool_call>\n<function=echo>\n<parameter=text>\n"
    'a, "b"\n</parameter>\n<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>',
    "": _AS_TEXT,
}
ARGUMENTS = {"text": 'a, "b"', "times": 2}


def _look_up(table, name):
    return next((value for pattern, value in table.items() if re.match(pattern, name)), "")


def format_thought(name, text, context=""):
    """As the model writes it after this prompt."""
    opening, closing = _look_up(_THOUGHTS, name)
    return opening * (not context.rstrip().endswith(opening.strip())) + text + closing


def format_answer(name, text):
    return _look_up(_ANSWERS, name) + text


def format_call(name):
    return _look_up(_CALLS, name)


@functools.cache
def _build_vocabulary():
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    words = "to commentary final analysis user self echo Yes No CALCULATE ANSWER assistant"
    text = [f'{word} {word}\n\n{{"' for word in words.split()] * 3
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(text, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return inner.to_str()


def build_tokenizer(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_build_vocabulary()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=source,
    )
    tags = sorted(set(_CONTROL.findall(source + _look_up(_UNMENTIONED, name))))
    tokenizer.add_tokens([AddedToken(tag, normalized=False, special="|" in tag) for tag in tags])
    return tokenizer


@functools.cache
def get_template(name):
    tokenizer = build_tokenizer(name)
    return Template(TokenCodec(tokenizer, frozenset([tokenizer.eos_token_id])), 50_000)
