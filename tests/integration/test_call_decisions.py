"""The decisions of one logged call."""

from explorer.workspace import conversations
from tests.support.drivers import start_exploration

MESSAGES = [
    {"role": "user", "content": "Is ice cold? Say Yes or No."},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "Is fire cold?"},
    {"role": "assistant", "content": "No"},
]


def test_a_call_selects_its_replys_decision_also_after_an_edit(get_engine, tiny_model):
    engine = get_engine(tiny_model)
    whole = start_exploration(engine, messages=MESSAGES, options=("Yes", "No"), decision=2).live.snapshot
    runner = start_exploration(engine, messages=MESSAGES, options=("Yes", "No"), call=2)
    assert runner.live.snapshot.conversation.decisions == (whole.decision,)
    assert runner.run_action(conversations.edit_system_prompt, "Be brief.").decision.taken == "No"
