"""The layer, the winner and the error that are named for a decision."""

import math

import numpy as np
import pytest
from transformers import AutoTokenizer

import explorer
from explorer.agent.parsing.reasoning import DEFAULT_REASONING
from explorer.analysis.lens import Lens
from explorer.core.runs import Run
from explorer.views import headline, summary
from tests.support import tiny
from tests.support.drivers import NAMES, TEXT, read_steps, run_command, start_exploration
from tests.support.reference_model import ReferenceModel


def create_lens(logprobs):
    rows = np.array([-200.0, *logprobs])
    return Lens(np.stack([rows, rows - 5], axis=1), ())


@pytest.mark.parametrize(
    ("logprobs", "expected"),
    [
        ([-60, -45, -61.2, -30.4, -50, -30.7, -0.6, 0], 6),  # a larger rise where P is negligible
        ([-60, -2, -40, -20, -7, -1], 5),  # a rise that a later block reverses
        ([-17, -15, -11.9, -4.5, -3.2, -0.2], 3),
        ([-1, -1, -1], 2),
        ([-1], 0),
    ],
)
def test_the_emergence_layer_is_the_largest_lasting_rise(logprobs, expected):
    assert create_lens(logprobs).find_emergence_layer((1, 2)) == expected


def test_against_all_other_tokens_the_named_option_emerges():
    named = np.array([-200, -30, -25, -16.8, -7.3, -1.7])
    logprobs = np.stack([np.log1p(-np.exp(named)), named], axis=1)
    assert Lens(logprobs, ()).find_emergence_layer((None, 7)) == 4


@pytest.fixture(scope="module")
def gpt2():
    return explorer.load(tiny.GPT2)


@pytest.mark.parametrize("options", [(" a", "*"), ("*", " a")])
def test_the_top_token_wins_against_all_others(gpt2, options):
    reference, text = ReferenceModel(tiny.GPT2), "She opened the box and found"
    choice = gpt2.decide(text=text, options=options, contrast="She opened the box and")
    snapshot, token = choice._compute_snapshot(lambda s: (s.lens_query, s.contrast_query)), 257
    logprobs = reference.compute_logprobs(Run(tuple(choice.token_ids)))
    assert logprobs.argmax() == token and logprobs[token] < math.log(0.5)
    assert choice.gap == pytest.approx(reference.compute_gap(snapshot.run, snapshot.scored), abs=1e-3)

    assert summary.build_summary(snapshot)[0].startswith('It writes " a"')
    assert choice.findings()["How sure"].startswith('The model writes " a"')
    assert snapshot.contrast_stats.takes_other_option and not snapshot.contrast_stats.strays
    flipped = choice.flip()
    assert flipped.flipped and flipped.gap * choice.gap > 0
    assert reference.compute_logprobs(flipped._compute_snapshot().run).argmax() != token


def test_the_scenarios_contrast_is_for_the_option_that_was_not_written(get_engine, tmp_path):
    engine, path = get_engine(tiny.SMALL), tmp_path / "story.toml"
    prompt = "Name any animal."
    top = find_top_token(engine, path, prompt)
    path.write_text(
        f'system = "Be brief."\noptions = ["{top}", "*"]\nmax_tokens = 3\n'
        f'[contrast]\n"{top}" = ["Name a bird."]\n"*" = ["Say hello."]\n'
    )
    snapshot = start_exploration(engine, scenario=str(path), prompt=prompt, options=(top, "*")).live.snapshot
    assert snapshot.decision.taken == top and snapshot.lens.gap < 0
    assert snapshot.contrast.prompts == ("Say hello.",)


def find_top_token(engine, path, prompt):
    path.write_text('system = "Be brief."\noptions = ["Yes", "No"]\nmax_tokens = 3\n')
    run = start_exploration(engine, scenario=str(path), prompt=prompt, options=("Yes", "No"))
    return run.live.snapshot.lens.top[-1][0][0]


def test_two_unlikely_options_get_no_verdict(gpt2):
    choice = gpt2.decide(text=TEXT, options=(" staging", " production"))
    snapshot = choice._compute_lenses()
    assert snapshot.lens.logprobs[-1].max() < math.log(1e-4)
    top = ReferenceModel(tiny.GPT2).compute_logprobs(snapshot.run).max().exp()
    assert summary.build_summary(snapshot) == [f'Neither option is likely here: the top token is " Mary" ({top:.2f}).']
    assert "prefers" not in choice.findings()["How sure"]

    broken = gpt2.decide(text=TEXT, options=NAMES).scale("L0.MLP@all", -30)._compute_lenses()
    assert broken.lens.has_unlikely_options and not broken.baseline.has_unlikely_options
    assert "neither option is likely" in summary.build_summary(broken)[0]
    assert not list(headline.list_warnings(broken))


def test_a_reply_that_is_cut_off_names_the_limit_and_is_kept(capsys, tmp_path, get_engine):
    session = tmp_path / "cut.session"
    arguments = ["--model", tiny.SMALL, "--prompt", "Tell me a story.", "--max-tokens", 2]
    status, _, errors = run_command(capsys, "report", *arguments, "--save", session)
    reply = read_steps(session)[-1].snapshot.conversation.messages[-1].content
    assert status == 2 and "Raise --max-tokens" in errors and "--options" not in errors
    assert reply and errors.rstrip().endswith(reply.rstrip())


@pytest.mark.parametrize(
    "arguments",
    [
        ["--model", "a", "--model", "b"],
        ["check", "--revision", "a", "--revision=b"],
        ["report", "--reasoning", "--no-reasoning"],
        ["report", "--options", "a", "b", "--options", "c", "d"],
        ["export", "calculator-tour", "-o", "a.html", "--output", "b.html"],
    ],
)
def test_an_option_that_takes_one_value_is_refused_twice(capsys, arguments):
    status, _, errors = run_command(capsys, *arguments)
    assert status == 2 and "is given 2 times" in errors


def test_a_cut_thought_is_closed_as_a_whole_one(tmp_path):
    """This tokenizer joins punctuation and the line breaks after it into one token."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.REASONING)
    directory = tiny.build_model(tmp_path, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    (tmp_path / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(directory)
    model = explorer.load(directory)

    def decide_with_thought(thought):
        reply = {"role": "assistant", "content": DEFAULT_REASONING.wrap_reasoning(thought) + "ANSWER: 19"}
        return model.decide(messages=[{"role": "user", "content": "What is 12 + 7?"}, reply])

    sentences = ["A sum.", " Adding 12 + 7...", " Is it?", " Steps:", "\n\n12 plus 7", "\nSo (19)."]
    for last in (" Let me go on.", " Then 19"):
        whole = decide_with_thought("".join(sentences) + last)
        expected = [decide_with_thought("".join(sentences[:count])).gap for count in range(len(sentences) + 1)]
        assert whole.reasoning().values == pytest.approx([*expected, whole.gap], abs=1e-4)
        assert whole.remove(last).gap == pytest.approx(expected[-1], abs=1e-4)


def test_a_checks_margin_is_positive_for_the_top_token(gpt2):
    text = "She opened the box and found"
    choice = gpt2.decide(text=text, options=(" a", "*"))
    first, second = ReferenceModel(tiny.GPT2).compute_logprobs(Run(tuple(choice.token_ids))).topk(2).values
    (margin,) = choice.check({"a": [text]}).margins.values.flatten()
    assert choice.gap < 0 and margin == pytest.approx(float(first - second), abs=1e-3)
