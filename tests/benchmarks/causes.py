"""How exactly and how fast `why` finds planted causes, beside two methods that rank single parts."""

import json
import random
import statistics
from itertools import chain, starmap
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer

import explorer
from explorer.analysis.why.analysis import get_target
from explorer.analysis.why.queries import SuspectsQuery, WhyQuery
from explorer.core.runs import Run
from tests.benchmarks.cause_cases import DOMAINS, KINDS, generate_case
from tests.benchmarks.cause_validation import PlainModel, find_valid_case, iter_valid_cases
from tests.benchmarks.timing import print_heading, print_row, time_call
from tests.support.tiny import DEFAULT, REASONING

SEED, CASE_COUNT, FILLER_COUNT = 2, 60, 8  # seeds 0 and 1 are for tuning
CLOSE_CALL_SEED, _CLOSE_CALL_DRAWS = 3, 6  # the controls were tuned on the close calls of SEED
_SAMPLE_INDICES, _SAMPLE_FILLER_COUNT = (1, 16, 27, 38), 4  # four kinds, in four domains
_SURROGATE_SAMPLES, _REPLY_TOKENS = 64, 6
_TIMED_FILLER_COUNTS = {"300 tokens": 30, "4,000 tokens": 347}


class Answer(NamedTuple):
    parts: set[str]
    verdict: str
    preconditions: list[str]


def find_by_why(model, case, directory):
    why = model.decide(**case.build_arguments(directory)).why()
    parts = {part["text"] for cause in why.causes for part in cause["parts"]}
    return Answer(parts, why.verdict, [part["text"] for part in why.preconditions])


def find_by_single_removal(plain, case):
    return {part for part in case.parts[::-1] if plain.compute_margin(case, [part]) <= 0}


def find_by_surrogate(plain, case):
    """Fit the margin linearly, and remove the heaviest parts until the fit predicts a change."""
    masks = np.random.default_rng(0).random((_SURROGATE_SAMPLES, len(case.parts))) < 0.5
    masks = np.array(sorted(masks.tolist()))  # so that consecutive prompts share a prefix
    margins = [plain.compute_margin(case, tuple(np.array(case.parts, object)[mask])) for mask in masks]
    *weights, margin = np.linalg.lstsq(np.c_[masks, np.ones(len(masks))], margins)[0]
    ranked = sorted(zip(weights, case.parts, strict=True))
    if alone := {part for weight, part in ranked if margin + weight <= 0}:
        return alone
    predictions = margin + np.cumsum([weight for weight, _ in ranked])
    return {part for _, part in ranked[: 1 + int(np.argmax(predictions <= 0))]} if predictions.min() <= 0 else set()


def format_share(outcomes):
    return f"{sum(outcomes := list(outcomes))} of {len(outcomes)}"


def score_parts(cases, found_parts):
    """Return the F1 over all planted parts, the exact answers, and the right answers where no cause was planted."""
    pairs = [(c.planted_parts, found) for c, found in zip(cases, found_parts, strict=True) if c.kind != "close call"]
    hit_count = sum(len(planted & found) for planted, found in pairs)
    f1 = 2 * hit_count / sum(len(planted) + len(found) for planted, found in pairs)
    exact_answers = format_share(planted == found for planted, found in pairs)
    return f"{f1:.1%}", exact_answers, format_share(not found for planted, found in pairs if not planted)


def print_verdicts(plain, cases, answers):
    pairs = list(zip(cases, answers, strict=True))
    print_heading("Verdicts of `why`", "Kind", "Expected verdict")
    for kind in KINDS:
        expected = {"no cause": "no_cause", "close call": "fragile"}.get(kind, "cause")
        print_row(kind, format_share(answer.verdict == expected for case, answer in pairs if case.kind == kind))
    listed = ((case, part) for case, answer in pairs for part in answer.preconditions)
    print_row("preconditions that plain passes confirm", format_share(starmap(plain.is_precondition, listed)))


def time_search(model, tokenizer, case, directory):
    """Return the times until the suspects and until the first cause, in passes, and whether that is the planted one.

    Return None if the model does not write the case's value.
    """
    # The command is prefilled, since the default model ignores the format after thousands of tokens.
    messages, engine = [*case.build_messages(), {"role": "assistant", "content": f"{case.command}:"}], model._engine
    ids = tokenizer.apply_chat_template(messages, continue_final_message=True).input_ids
    (backend := engine.core.context.backend).clear_caches()
    one_pass, _ = time_call(backend.compute_gap, Run(tuple(ids)), (0, 1))
    reply = tokenizer.decode(list(chain.from_iterable(backend.generate_tokens(Run(()), ids, _REPLY_TOKENS))))
    if (value := reply.strip()[: len(case.value)]).lower() != case.value.lower():
        return None
    (path := directory / "request.json").write_text(json.dumps({"messages": messages, "continue_final_message": True}))
    target = get_target(model.decide(messages=path, options=(value, "*"), max_tokens=_REPLY_TOKENS)._compute_lenses())
    suspects, _ = time_call(engine.run_query, SuspectsQuery(target))
    search, result = time_call(engine.run_query, WhyQuery(target, is_first_only=True))
    found = {part.text for cause in result.causes for part in cause.parts}
    return suspects / one_pass, (suspects + search) / one_pass, found == case.planted_parts


def run_benchmarks(directory):
    plain, model = PlainModel(DEFAULT), explorer.load(DEFAULT)
    cases = list(iter_valid_cases(plain, SEED, CASE_COUNT, FILLER_COUNT))
    answers = [find_by_why(model, case, directory) for case in cases]
    print_heading("Causes", "Method", "F1", "Exact sets", '"No cause" right')
    print_row("`why`", *score_parts(cases, [answer.parts for answer in answers]))
    print_row("One part at a time", *score_parts(cases, [find_by_single_removal(plain, case) for case in cases]))
    print_row("Linear surrogate", *score_parts(cases, [find_by_surrogate(plain, case) for case in cases]))
    print_verdicts(plain, cases, answers)
    print_close_calls(plain, model, directory)
    print_times(model, directory)
    print_reasoning_sample(directory)


def print_reasoning_sample(directory):
    plain = PlainModel(REASONING)
    cases = list(filter(None, (find_valid_case(plain, SEED, i, _SAMPLE_FILLER_COUNT) for i in _SAMPLE_INDICES)))
    del plain  # 12 GB
    model = explorer.load(REASONING)
    print_heading(REASONING, "Kind", "Verdict", "Exact set")
    for case in cases:
        answer = find_by_why(model, case, directory)
        print_row(case.kind, answer.verdict, answer.parts == case.planted_parts)


def print_close_calls(plain, model, directory):
    indices = range(KINDS.index("close call"), _CLOSE_CALL_DRAWS * len(KINDS), len(KINDS))
    cases = filter(None, (find_valid_case(plain, CLOSE_CALL_SEED, index, FILLER_COUNT) for index in indices))
    verdicts = (find_by_why(model, case, directory).verdict for case in cases)
    print_row(f"close call, seed {CLOSE_CALL_SEED}", format_share(verdict == "fragile" for verdict in verdicts))


def print_times(model, directory):
    """Time a cause that stands once, twice and three times. A pass is the time from a cold cache to the gap."""
    print_heading("Time of the search, in passes", "Prompt", "Until the suspects", "Until the cause", "Exact sets")
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT)
    for name, filler_count in _TIMED_FILLER_COUNTS.items():
        rng, rows = random.Random(SEED), []
        for kind, domain in zip(KINDS[:3], DOMAINS, strict=False):
            drawn = (generate_case(rng, kind, domain, filler_count) for _ in range(20))
            rows.append(next(filter(None, (time_search(model, tokenizer, case, directory) for case in drawn))))
        suspects, causes, outcomes = zip(*rows, strict=True)
        print_row(name, f"{statistics.mean(suspects):.2f}", f"{statistics.mean(causes):.1f}", format_share(outcomes))
