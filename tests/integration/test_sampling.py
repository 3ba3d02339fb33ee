"""Replies under a model's generation config, against transformers' `generate`."""

import shutil
from itertools import chain

import pytest
import torch
from transformers import AutoModelForCausalLM, LogitsProcessorList

from explorer.analysis.context import AnalysisContext
from explorer.core.runs import Run
from explorer.core.scenario import RAW_TEXT
from explorer.errors import UserError
from explorer.experiments.check.batch_decoder import BatchDecoder
from tests.support import tiny
from tests.support.backends import parse_interventions
from tests.support.model_loading import edit_json, load_model

TEXT = "Repeat: one two three one two three one two three one two"
TOKEN_COUNT = 20  # more than a batch decodes in step
EOS = 2


@pytest.fixture(scope="module")
def models():
    return load_model(tiny.SMALL), AutoModelForCausalLM.from_pretrained(tiny.SMALL, dtype=torch.float32)


@pytest.fixture(scope="module")
def prompt(models):
    return tuple(models[0].tokenizer.encode(TEXT))


@pytest.fixture
def configure_generation(models, monkeypatch):
    """Returns a function that gives both models generation settings, and returns a `Lab`."""

    def set_generation_config(**settings):
        for model in (models[0].structure.model, models[1]):
            for name, value in settings.items():
                monkeypatch.setattr(model.generation_config, name, value)
        return AnalysisContext(models[0], {})

    return set_generation_config


def generate_reference(model, ids, token_count=TOKEN_COUNT):
    output = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=token_count)
    return output[0, len(ids) :].tolist()


def flatten_chunks(chunks):
    return list(chain.from_iterable(chunks))


def decode_in_batch(lab, run, scenario, prompts):
    decoder = BatchDecoder(lab)

    def collect_tokens(ids):
        tokens = []
        for chunk in decoder.generate_tokens(run, scenario, ids, TOKEN_COUNT):
            tokens += chunk
            yield
        return tokens

    return decoder.decode_batch([collect_tokens(ids) for ids in prompts])


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "do_sample": True, "temperature": 5.0, "top_p": 0.9},
        {"no_repeat_ngram_size": 3},
        {"suppress_tokens": [1296], "bad_words_ids": [[582, 827]]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_greedy_replies_equal_generate_on_every_path(settings, configure_generation, models, prompt):
    unpenalised = flatten_chunks(configure_generation().backend.generate_tokens(Run(()), prompt, 6))
    lab = configure_generation(**settings)
    expected = generate_reference(models[1], prompt)
    assert expected[:6] != unpenalised
    for hint in ((), unpenalised, expected):
        chunks = list(lab.backend.generate_tokens(Run(()), prompt, len(expected), hint))
        assert flatten_chunks(chunks) == expected
    assert len(chunks[0]) > 1  # the correct guess was accepted
    batched, _ = decode_in_batch(lab, Run(()), RAW_TEXT, [prompt, prompt[:-2]])
    assert batched[: len(expected)] == expected


def test_settings_that_count_new_tokens_survive_a_continuation(configure_generation, models, prompt):
    lab = configure_generation(min_new_tokens=5, sequence_bias=[[[EOS], 100.0]], begin_suppress_tokens=[1296])
    expected = generate_reference(models[1], prompt)
    assert len(expected) == 6 and expected[-1] == EOS
    assert flatten_chunks(lab.backend.generate_tokens(Run(()), prompt, 6)) == expected
    continued = lab.backend.generate_tokens(Run(()), [*prompt, *expected[:2]], 4, prompt_length=len(prompt))
    assert flatten_chunks(continued) == expected[2:]
    assert decode_in_batch(lab, Run(()), RAW_TEXT, [prompt])[0][:6] == expected


def test_removed_tokens_incur_no_penalty(configure_generation, models):
    lab = configure_generation(repetition_penalty=3.0)
    ids = tuple(models[0].tokenizer.encode("Say Paris. The capital of France is"))
    run = Run(ids).add_interventions(parse_interventions("@1"))
    expected = generate_reference(models[1], ids[:1] + ids[2:], 4)
    assert expected[0] == ids[1]
    assert flatten_chunks(lab.backend.generate_tokens(run, ids, 4)) == expected
    assert decode_in_batch(lab, run, RAW_TEXT, [ids])[0][:4] == expected


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.2}, {}], ids=str)
def test_samples_follow_the_distribution_of_generate(settings, configure_generation, models, prompt):
    backend = configure_generation(**settings).backend
    output = models[1].generate(
        torch.tensor([prompt[:3]]),
        do_sample=True,
        temperature=1.5,
        max_new_tokens=1,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected, logits = output.scores[0][0].softmax(0), output.logits[0][0].numpy()
    samplers = (backend.create_sampler(Run(()), prompt[:3], 1.5, seed) for seed in range(200))
    tokens = torch.tensor([select_token(logits, prompt[:3]) for select_token in samplers])
    assert expected[tokens].min() > 0 and len(tokens.unique()) > 1
    frequencies = tokens.bincount(minlength=len(expected)) / len(tokens)
    torch.testing.assert_close(frequencies, expected, atol=0.1, rtol=0)


def test_a_sample_is_the_same_on_every_path(configure_generation, prompt):
    lab = configure_generation(repetition_penalty=1.3, top_p=0.8)
    options = {"temperature": 1.2, "seed": 4}
    sample = flatten_chunks(lab.backend.generate_tokens(Run(()), prompt, TOKEN_COUNT, **options))
    assert flatten_chunks(lab.backend.generate_tokens(Run(()), prompt, TOKEN_COUNT, sample, **options)) == sample
    assert decode_in_batch(lab, Run(()), RAW_TEXT.replace_fields(**options), [prompt]) == [sample]


def test_greedy_decoding_without_penalties_calls_no_processor(configure_generation, prompt, monkeypatch):
    backend = configure_generation(top_p=0.5, do_sample=True).backend
    monkeypatch.delattr(LogitsProcessorList, "__call__")
    assert len(flatten_chunks(backend.generate_tokens(Run(()), prompt, 2))) == 2


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_settings_are_read_from_the_models_files(file, tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    if file == "config.json":
        (directory / "generation_config.json").unlink()
    edit_json(directory / file, repetition_penalty=0.01)
    expected = generate_reference(AutoModelForCausalLM.from_pretrained(directory), (5, 6, 7), 4)
    assert set(expected) <= {5, 6, 7}
    assert (
        flatten_chunks(AnalysisContext(load_model(directory), {}).backend.generate_tokens(Run(()), (5, 6, 7), 4))
        == expected
    )


def test_an_invalid_setting_is_named(configure_generation, prompt):
    with pytest.raises(UserError, match=r"`penalty` has to be .* generation_config\.json"):
        flatten_chunks(configure_generation(repetition_penalty=-1.0).backend.generate_tokens(Run(()), prompt, 1))
