"""An agent whose model says what it is told to."""

from explorer.agent.loop import Agent
from explorer.core.conversation import Conversation
from explorer.core.scenario import Prompt
from explorer.datasets.scenarios import load_scenario

CALCULATOR = load_scenario("calculator")


def create_scripted_agent(template, *replies, functions=None, score=lambda context, ids: -1.0, log=None):
    """Each reply ends with the tokenizer's end token. `log` collects the tokens asked for."""
    waiting = iter(replies)

    def generate_tokens(_, limit):
        end = template.tokens.tokenizer.eos_token_id
        for token in [*template.tokens.encode_fragment(next(waiting)), end][:limit]:
            if log is not None:
                log.append(token)
            yield [token]

    return Agent(template, generate_tokens, functions or {}, score)


def start_conversation(scenario=CALCULATOR, question="What is 12 + 7?", options=None):
    return Conversation.from_prompt(Prompt(question, scenario, options), scenario.preamble)


def run_scripted_conversation(
    template, *replies, scenario=CALCULATOR, question="What is 12 + 7?", options=None, **rest
):
    agent = create_scripted_agent(template, *replies, **rest)
    return list(agent.run_conversation(start_conversation(scenario, question, options)))[-1]


def replay_messages(template, scenario, *messages, options=None):
    return list(create_scripted_agent(template).run_conversation(Conversation(scenario, messages, options)))[-1]


def get_text_after(conversation, decision):
    return "".join(conversation.threads[decision.thread].pieces[decision.position :])
