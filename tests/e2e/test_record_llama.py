"""From the API clients, through `record` and llama.cpp's server, to an analysis of the logged call."""

import os
import shutil

import anthropic
import openai
import pytest

from explorer.datasets.calls.reader import iter_calls
from tests.support import tiny
from tests.support.drivers import run_json_command
from tests.support.llama_server import convert_to_gguf, run_llama_server
from tests.support.recording import run_recorder

pytestmark = pytest.mark.skipif(
    not shutil.which("llama-server") and not os.environ.get("CI"), reason="needs llama-server"
)

KEY = "Zq81mVt03LkPw7Hx"
SYSTEM = "You are a concise assistant."
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
MESSAGES = [{"role": "system", "content": SYSTEM}, *QUESTION]
SETTINGS = {"model": tiny.SMALL, "temperature": 0}


def send_chat_calls(client):
    """Yield the reply and the prompt's token count, unstreamed and then streamed."""
    completion = client.chat.completions.create(messages=MESSAGES, max_tokens=8, **SETTINGS)
    reply = completion.choices[0].message.content
    yield reply, completion.usage.prompt_tokens
    follow_up = [{"role": "assistant", "content": reply}, {"role": "user", "content": "And of Italy? Grazie 🙂"}]
    *chunks, last = client.chat.completions.create(
        messages=MESSAGES + follow_up, max_tokens=8, stream=True, stream_options={"include_usage": True}, **SETTINGS
    )
    yield "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.prompt_tokens


def send_responses_call(client):
    *_, last = client.responses.create(
        instructions=SYSTEM, input=QUESTION, max_output_tokens=8, stream=True, **SETTINGS
    )
    return last.response.output_text, last.response.usage.input_tokens


def send_messages_call(client):
    with client.messages.stream(
        model=tiny.SMALL, system=SYSTEM, messages=QUESTION, max_tokens=8, extra_body={"temperature": 0}
    ) as stream:
        message = stream.get_final_message()
    return message.content[0].text, message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """The log's path, and the reply and the prompt's token count that the client got for each call."""
    directory = tmp_path_factory.mktemp("recording")
    model_path = convert_to_gguf(tiny.SMALL, directory / "model.gguf")
    with (
        run_llama_server(model_path, "--api-key", KEY) as origin,
        run_recorder(f"{origin}/v1", directory / "calls.jsonl") as recorder,
        openai.OpenAI(base_url=f"{recorder.origin}/v1", api_key=KEY, max_retries=0) as openai_client,
        anthropic.Anthropic(base_url=recorder.origin, api_key=KEY, max_retries=0) as anthropic_client,
    ):
        results = [
            *send_chat_calls(openai_client),
            send_responses_call(openai_client),
            send_messages_call(anthropic_client),
        ]
    model_path.unlink()
    return recorder.path, results


def test_each_call_is_logged_with_the_reply_that_the_client_got(recording):
    path, results = recording
    calls = [call.parse() for call in iter_calls(path)]
    assert [(call.messages[-1].content, call.failure) for call in calls] == [(reply, "") for reply, _ in results]
    assert "Paris" in results[0][0]
    assert KEY not in path.read_text()


@pytest.mark.parametrize("number", [1, 2, 3, 4], ids=["chat", "chat stream", "responses stream", "messages stream"])
def test_our_prompt_has_as_many_tokens_as_the_server_counted(recording, capsys, number):
    path, results = recording
    arguments = [
        "--messages",
        path,
        "--call",
        number,
        "--model",
        tiny.SMALL,
        "--options",
        results[number - 1][0].split()[0],
        "*",
    ]
    result = run_json_command(capsys, "why", *arguments)
    logged = result["logged_call"]
    assert logged["prompt_tokens"] == logged["logged_prompt_tokens"] == results[number - 1][1]
    assert result["verdict"] in ("cause", "no_cause", "fragile")
