"""Where a decision lies, which tokens it scores, and what the reply takes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from explorer.agent.loop import Agent
from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from explorer.core.conversation import Option, compute_exclusive_probabilities
from explorer.core.scenario import RAW_TEXT, Message, Prompt, Scenario, Tool
from explorer.datasets.scenarios import load_scenario
from explorer.errors import UserError
from tests.support.drivers import run_json_command
from tests.support.scripted import (
    CALCULATOR,
    create_scripted_agent,
    get_text_after,
    replay_messages,
    run_scripted_conversation,
    start_conversation,
)
from tests.support.tiny import GPT2, PYTHIA, SMALL

TWO_TOOLS = load_scenario("two-tools")
SUPPORT = Scenario(
    system="Reply with SEARCH:, REFUND:, ESCALATE: or ANSWER:",
    options=("REFUND", "ESCALATE", "SEARCH", "ANSWER"),
    tools=tuple(Tool(c, "fixed", f"{c}:", reply="ok") for c in ("REFUND", "ESCALATE", "SEARCH")),
)
NATIVE = Scenario(
    style="native",
    options=("<call>", "*"),
    tools=tuple(Tool(name, "fixed", reply="ok") for name in ("find", "find_all", "refund")),
)
NORTH = "Canada is a country in North America, so the answer is Yes"


def build_template(tokenizer):
    return Template(TokenCodec(tokenizer, frozenset([tokenizer.eos_token_id])), 8192)


@pytest.fixture(scope="module")
def chat():
    return build_template(AutoTokenizer.from_pretrained(SMALL))


@pytest.fixture(scope="module")
def gpt2():
    """An agent on plain forward passes."""
    model = AutoModelForCausalLM.from_pretrained(GPT2).requires_grad_(False)

    def compute_logprobs(ids):
        return model(torch.tensor([ids])).logits[0].log_softmax(1)

    def generate_tokens(context, limit):
        ids = list(context)
        for _ in range(limit):
            ids.append(int(compute_logprobs(ids)[-1].argmax()))
            yield ids[-1:]

    def score_tokens(context, ids):
        rows = compute_logprobs([*context, *ids])[len(context) - 1 :]
        return float(rows[range(len(ids)), list(ids)].sum())

    return Agent(build_template(AutoTokenizer.from_pretrained(GPT2)), generate_tokens, {}, score_tokens)


def find_raw_decision(agent, text, *options):
    return agent.find_first_decision(Prompt(text, RAW_TEXT, options or None), ())


def get_pieces(decision):
    return [*decision.shared, *(option.piece for option in decision.options)]


def build_biased_scorer(template, word):
    token = template.tokens.encode_fragment(word)[0]
    return lambda context, ids: -1.0 if token in ids else -9.0


@pytest.mark.parametrize(
    ("model", "text", "options", "gap"),
    [
        (GPT2, "The war lasted from the year 1832 to the year 18", ("60", "20"), 2.442),
        (PYTHIA, "The carpenter", (" does", " do"), 3.403),
    ],
)
def test_raw_options_are_scored_after_the_whole_text(capsys, model, text, options, gap):
    report = run_json_command(capsys, "report", "--model", model, "--text", text, "--options", *options)
    assert report["gap"] == pytest.approx(gap, abs=2e-3)


def test_an_option_inside_a_word_is_not_the_decision(capsys, tmp_path):
    question = "Is Canada in America? Explain, then end with Yes or No."
    path = tmp_path / "log.json"
    path.write_text(f'[{{"role": "user", "content": "{question}"}}, {{"role": "assistant", "content": "{NORTH}"}}]')
    argv = ("report", "--model", SMALL, "--messages", path, "--options", "Yes", "No")
    assert run_json_command(capsys, *argv)["gap"] == pytest.approx(1.861, abs=2e-3)


@pytest.mark.parametrize(
    ("reply", "options", "rest", "taken"),
    [
        (NORTH, ("Yes", "No"), " Yes", "Yes"),
        ("Yesterday Noël said so. No", ("Yes", "No"), " No", "No"),
        ("No doubt about it: Yes.", ("Yes", "No"), " Yes.", "Yes"),
        ("You want Yes or No. It is No.", ("Yes", "No"), " No.", "No"),
        ("Yes, and No one denies it. No.", ("Yes", "No"), "Yes, and", "Yes"),
        ("So the answer is yes.", ("Yes", "No"), " yes.", "Yes"),
        ("Yes", (" Yes", " No"), "Yes", "Yes"),
        ("Of 3.5 and 13, neither: 3", ("3", "4"), "3<|im_end|>", "3"),
        ("ANSWER: C is right", ("A", "C"), " C is", "C"),
        ("Perhaps.", ("Yes", "No"), "Perhaps", None),
    ],
)
def test_the_decision_is_where_an_option_is_chosen(chat, reply, options, rest, taken):
    conversation = run_scripted_conversation(chat, reply, options=options)
    (decision,) = conversation.decisions
    assert get_text_after(conversation, decision).startswith(rest)
    assert decision.taken == taken
    assert {option.piece.startswith(" ") for option in decision.options} == {rest[0] == " "}


@given(st.lists(st.sampled_from(["Yes", "No", "rth", " ", " or ", ".", ",", "\n", "-", "it", "ë"])))
def test_stopping_early_finds_the_same_decision(chat, parts):
    reply, prompt = "".join(parts), Prompt("Well?", CALCULATOR, ("Yes", "No"))
    early = create_scripted_agent(chat, reply).find_first_decision(prompt, CALCULATOR.preamble)
    conversation = run_scripted_conversation(chat, reply, question=prompt.text, options=prompt.options)
    assert early == next(iter(conversation.decisions), None)


def test_only_trailing_white_space_passes_to_the_options(gpt2):
    stepped = find_raw_decision(gpt2, "The capital of Italy is ", "Rome", "London")
    whole = find_raw_decision(gpt2, "The capital of Italy is", " Rome", " London")
    assert (stepped.ids, stepped.scored, stepped.taken) == (whole.ids, whole.scored, "Rome")
    assert find_raw_decision(gpt2, "It was un", "able", "fair").ids == tuple(gpt2.tokens.encode_fragment("It was un"))


def test_an_option_whose_tokens_begin_the_other_is_every_other_token(gpt2):
    longer_first = find_raw_decision(gpt2, "She moved to", " New York", " New")
    assert get_pieces(longer_first) == [" New", " York", "*"]
    assert gpt2.replace_options(longer_first, (" New", " New York")).scored == longer_first.scored[::-1]


def test_options_without_their_space_come_with_the_spaced_pair(gpt2):
    typed_decision = find_raw_decision(gpt2, "The capital of France is", "Paris", "London")
    assert (get_pieces(typed_decision), get_pieces(typed_decision.spaced)) == (
        ["Paris", "London"],
        [" Paris", " London"],
    )
    assert find_raw_decision(gpt2, "The war lasted from the year 1832 to the year 18", "60", "20").spaced is None


def test_tokens_are_scored_where_they_were_offered(gpt2):
    cities = find_raw_decision(gpt2, "She moved to", " New York", " New Jersey")
    offered = gpt2.resolver.resolve_tokens(cities, *gpt2.tokens.encode_fragment(" Orleans Zealand"))
    assert (offered.ids, offered.pair) == (cities.ids, (" New Orleans", " New Zealand"))
    again = find_raw_decision(gpt2, "She moved to", *offered.pair)
    assert (again.ids, again.scored) == (offered.ids, offered.scored)


def test_a_raw_text_has_one_start_token_and_no_end_token():
    words = ["<s>", "</s>", "one", "two", "three"]  # and no "a", nor a token for the unknown
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    template = build_template(tokenizer)
    for text in ("one two", "<s> one two"):
        decision = find_raw_decision(create_scripted_agent(template, "three"), text, "three", "one")
        assert (decision.ids, decision.scored, decision.taken) == ((0, 2, 3), (4, 2), "three")
    with pytest.raises(UserError, match="cannot encode"):
        find_raw_decision(create_scripted_agent(template, "three"), "one", "four", "one")


@pytest.mark.parametrize("pair", [("A", "A"), ("", "A")])
def test_options_that_cannot_be_told_apart_are_refused(chat, pair):
    with pytest.raises(UserError):
        create_scripted_agent(chat).make_decision(run_scripted_conversation(chat, "Hi"), 0, 161, pair)


def test_a_bare_result_is_still_a_result(chat):
    examples = tuple(m.replace_fields(content=m.content.removeprefix("TOOL RESULT: ")) for m in CALCULATOR.examples)
    bare = CALCULATOR.replace_fields(result="{result}", examples=examples, max_steps=2)
    conversation = run_scripted_conversation(chat, *["CALCULATE: 1"] * 3, scenario=bare)
    assert (conversation.stop, conversation.question) == ("step limit", "What is 12 + 7?")
    assert [m.content for m in conversation.messages if bare.is_tool_result(m)] == ["124", "1"]
    logged = replay_messages(chat, bare, *examples)
    assert [m.content for m in logged.messages if bare.is_tool_result(m)] == ["124"]


def test_the_pair_is_the_option_taken_against_its_strongest_rival(chat):
    conversation = run_scripted_conversation(
        chat, "So: SEARCH: 7", "Bye", scenario=SUPPORT, score=build_biased_scorer(chat, " ESCALATE")
    )
    (decision,) = conversation.decisions
    assert (decision.pair, decision.taken) == (("SEARCH", "ESCALATE"), "SEARCH")
    assert tuple(candidate.text for candidate in decision.candidates) == SUPPORT.options
    other = create_scripted_agent(chat).replace_options(decision, ("REFUND", "ANSWER"))
    own = run_scripted_conversation(chat, "So: SEARCH: 7", "Bye", scenario=SUPPORT, options=other.pair)
    assert own.decisions[0] == other
    assert {decision.pair for decision in own.decisions} == {("REFUND", "ANSWER")}
    assert other.taken == "SEARCH" and other.options[0].piece.startswith(" ")


def test_rivals_are_ranked_by_their_whole_probability(gpt2):
    options = (" New", " New York", " New Jersey", " Boston", " Timbuktu")
    decision = gpt2.find_first_decision(Prompt("She flew from", RAW_TEXT.replace_fields(options=options)), ())
    context = decision.ids[: decision.position]
    whole = {text: math.exp(gpt2.score(context, gpt2.tokens.encode_fragment(text))) for text in options}
    whole[" New"] -= whole[" New York"] + whole[" New Jersey"]
    ranked = sorted(options, key=lambda text: (text != decision.taken, -whole[text]))
    assert decision.pair == tuple(ranked[:2])


def test_a_candidate_gives_up_the_share_of_those_that_it_begins():
    nested = [Option("", ids, "") for ids in ((1,), (1, 2), (1, 2, 3), (4,))]
    assert compute_exclusive_probabilities(nested, [0.5, 0.3, 0.1, 0.2]) == pytest.approx([0.2, 0.2, 0.1, 0.2])


def test_stages_are_candidates_and_can_be_kept_as_the_pair(chat):
    first, stage, _ = run_scripted_conversation(chat, "CALL get_time: Rome", "ANSWER: 5", scenario=TWO_TOOLS).decisions
    assert [c.text for c in first.candidates] == ["ANSWER", "CALL get_weather", "CALL get_time"]
    assert (first.taken, first.suboption, stage.taken) == ("CALL", "CALL get_time", "CALL get_time")
    conversation = run_scripted_conversation(chat, "Well. ANSWER: green", scenario=TWO_TOOLS, options=stage.pair)
    (kept,) = conversation.decisions
    assert get_text_after(conversation, kept).startswith(" ANSWER")
    assert (get_pieces(kept)[-2:], kept.taken) == (get_pieces(stage)[-2:], "ANSWER")


def test_native_tools_are_a_second_decision(chat):
    call = '<tool_call>\n{"name": "find_all", "arguments": {}}\n</tool_call>'
    conversation = run_scripted_conversation(
        chat, call, "Done.", scenario=NATIVE, score=build_biased_scorer(chat, "refund")
    )
    called, which, answered = conversation.decisions
    assert (called.pair, called.taken, called.suboption) == (("<call>", "*"), "<call>", "find_all")
    assert [candidate.text for candidate in called.candidates] == ["find", "find_all", "refund"]
    assert which.pair == ("find_all", "refund")
    assert "".join(which.shared) == '<tool_call>\n{"name": "'
    assert answered.taken == "*"
    assert create_scripted_agent(chat).replace_options(answered, which.pair).shared == which.shared


def test_the_first_decision_runs_no_tool_and_writes_no_more_than_it_needs(chat):
    log, ran = [], []
    agent = create_scripted_agent(chat, "CALCULATE: 1 + 2 + 3", functions={"calculator": ran.append}, log=log)
    logged = (*CALCULATOR.preamble, Message("user", "Sum?"))
    decision = agent.find_first_decision(Prompt("", CALCULATOR, messages=logged), ())
    assert (chat.tokens.decode_bytes(log), ran) == (b"CALCULATE:", [])
    assert decision == run_scripted_conversation(chat, "CALCULATE: 1", "Bye", question="Sum?").decisions[0]


def test_a_result_is_yielded_at_once_and_never_made_twice(chat):
    ran = []

    def create_agent(*replies):
        return create_scripted_agent(chat, *replies, functions={"calculator": lambda text: ran.append(text) or 5})

    grown = create_agent("CALCULATE: 2 + 3").run_conversation(start_conversation())
    known = next(item for item in grown if item.messages[-1].from_tool)
    *_, conversation = create_agent("CALCULATE: 2 + 3", "ANSWER: 5").run_conversation(start_conversation(), known)
    assert (conversation.stop, ran) == ("answer", ["2 + 3"])
    list(create_agent("CALCULATE: 1 + 4", "ANSWER: 5").run_conversation(start_conversation(), known))
    assert ran == ["2 + 3", "1 + 4"]


def test_a_rerun_is_a_whole_conversation_with_the_same_pair(chat):
    parent = run_scripted_conversation(chat, "SEARCH: 7", "REFUND: 7", "ANSWER: done", scenario=SUPPORT)
    second = parent.decisions[1]
    *_, branch = create_scripted_agent(chat, "ANSWER: no").rerun_from_decision(parent, second)
    assert (branch.preamble_length, branch.fork_index, branch.stop) == (parent.preamble_length, 4, "answer")
    assert branch.messages == (*parent.messages[:4], Message("assistant", "ANSWER: no"))
    assert branch.decisions == (parent.decisions[0], second.replace_fields(taken="ANSWER"))
    extended = branch.replace_fields(messages=(*branch.messages, Message("user", "Why?")))
    *_, further = create_scripted_agent(chat, "ANSWER: so").run_conversation(extended)
    assert (len(further.decisions), len(further.threads)) == (3, 1)


@pytest.mark.parametrize("position", [5, 161, -2, -1])
def test_a_rerun_starts_from_any_token(chat, position):
    parent = run_scripted_conversation(chat, "I say ANSWER: it is 19")
    position %= len(parent.threads[0].ids) + 1
    placed = create_scripted_agent(chat).make_decision(parent, 0, position, ("Yes", "No"))
    *_, branch = create_scripted_agent(chat, placed.leading_text + "No").rerun_from_decision(parent, placed)
    assert placed.replace_fields(taken="No", spaced=None) in branch.decisions


def test_a_thought_has_room_of_its_own(chat):
    thought = f"<think>{'so ' * 300}</think>"
    assert run_scripted_conversation(chat, thought + "ANSWER: 19").stop == "answer"
    assert run_scripted_conversation(chat, "so " * 300 + "ANSWER: 19").stop == "token limit"
    limited = CALCULATOR.replace_fields(max_tokens=50)
    assert run_scripted_conversation(chat, thought + "ANSWER: 19", scenario=limited).stop == "token limit"
