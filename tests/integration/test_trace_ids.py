"""One conversation gives the same token ids in every format."""

import json
import random

import pytest

from explorer.workspace.arguments import Arguments
from tests.support import traces
from tests.support.files import write_file
from tests.support.logs import get_template, render_reference
from tests.support.scripted import create_scripted_agent


@pytest.mark.parametrize(("template_name", "seed"), [("qwen3", 0), ("qwen3", 1), ("qwen2_5", 2)])
def test_each_call_has_the_ids_of_its_request(tmp_path, template_name, seed):
    template, turns = get_template(template_name), traces.generate_turns(random.Random(seed))
    tools_path = write_file(tmp_path, "tools.json", json.dumps(traces.TOOLS))
    paths = traces.write_traces(tmp_path, turns)
    for number, index in enumerate(traces.list_reply_indices(turns), 1):
        request = traces.build_exchange(turns, index)["request"]
        prompt_ids = render_reference(template.tokens.tokenizer, request, index)
        results = {}
        for name, path in paths.items():
            arguments = Arguments(
                messages=path, call=number, tools=tools_path if name in traces.TOOLLESS_FORMATS else None
            )
            opening = arguments.build_state().branches[0].origin.opening
            *_, conversation = create_scripted_agent(template).run_conversation(opening)
            thread = conversation.threads[conversation.decisions[0].thread]
            assert list(thread.ids[: thread.spans[index].start]) == prompt_ids, (name, number)
            results[name] = thread.ids, conversation.decisions[0].ids
            count = None if name in ("tau-bench", "agentdojo") else traces.count_prompt_tokens(index)
            assert conversation.get_served_replies()[index] == count, (name, number)
        assert results == dict.fromkeys(paths, results["record"])
