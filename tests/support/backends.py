"""A model behind a backend, beside the same model under plain hooks."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from explorer.core.model import ModelSpec
from explorer.core.runs import ZERO, Contrast, Intervention, Patch, Run, Scale
from explorer.core.scenario import RAW_TEXT
from explorer.core.targets import parse_target
from explorer.model.backend import Backend
from explorer.model.execution import checkpointing
from explorer.model.execution.full_forward import FullForwardExecutor
from explorer.model.kernels import long_attention
from explorer.model.loading.loader import load_model
from tests.support import tiny
from tests.support.reference_model import ReferenceModel

# Longer than the tiny models' sliding windows, and past LongRoPE's switch.
IDS = (504, 2644, 284, 4162, 2204, 288, 260, 12830, 28, 2644, 4016, 260, 7133, 288, 19)
OTHERS = ((*IDS[:9], 4162, *IDS[10:]), (*IDS[:5], 81, 82, 83, 84, 85, 86, 87, *IDS[-2:]))
SCORED = (4162, 2644)
CONTRAST = Contrast(RAW_TEXT, (), (" a", " b"), ("any",))
PATCH = Patch(CONTRAST)

# Each family as it is loaded, and a few by full forward passes too.
_WHOLE = ("gpt2", "gpt_oss", "qwen3_5_text")
subjects = pytest.mark.parametrize(
    ("family", "incremental"), [*((family, True) for family in tiny.FAMILIES), *((f, False) for f in _WHOLE)]
)


def approx_array(value, within=2e-4):
    return pytest.approx(np.asarray(value), abs=within, rel=2e-4, nan_ok=True)


def force_long_prompt_paths(monkeypatch):
    """No activations are kept for a backward pass, and attention goes by blocks of queries."""
    monkeypatch.setattr(checkpointing, "_ACTIVATION_BUDGET_BYTES", 0)
    monkeypatch.setattr(checkpointing, "_ACTIVATION_BUDGET_FRACTION", 0)
    monkeypatch.setattr(long_attention, "_MIN_SCORE_COUNT", 0)
    monkeypatch.setattr(long_attention, "_QUERY_BLOCK_LIMITS", (4, 4))


def parse_interventions(*texts):
    """`L1.H2` is switched off, `L1.H2*3` scaled and `L1.H2=` patched."""

    def parse_intervention(text):
        place, _, factor = text.rstrip("=").partition("*")
        change = PATCH if text.endswith("=") else Scale(float(factor)) if factor else ZERO
        return Intervention(parse_target(place), change)

    return [parse_intervention(text) for text in texts]


def build_run(*texts, ids=IDS):
    return Run(ids).add_interventions(parse_interventions(*texts))


def create_backend(name, contrasts=OTHERS, incremental=True, **options):
    model = load_model(ModelSpec(name, **options), lambda _: None)
    if not incremental:
        model = replace(model, executor=FullForwardExecutor(model.executor.output))
    return model, Backend(model, lambda _: contrasts)


def create_backend_and_reference(name, contrasts=OTHERS, incremental=True):
    return create_backend(name, contrasts, incremental)[1], ReferenceModel(name, contrasts=contrasts)


def generate_reply(backend, context, count, run=None, **options):
    return tuple(chain.from_iterable(backend.generate_tokens(run or Run(()), context, count, **options)))


def measure_effects(backend, run, variants, scored=SCORED):
    """In the order of the variants. Each must come exactly once."""
    actual = list(backend.measure_effects(run, scored, variants))
    numbers, values = map(np.concatenate, zip(*actual, strict=True))
    assert sorted(numbers) == list(range(len(variants)))
    return values[numbers.argsort()]
