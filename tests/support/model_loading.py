"""Loading a model directly, and asking it for logits."""

import json
from pathlib import Path

import pytest
import torch

from explorer.core.model import ModelSpec
from explorer.errors import UserError
from explorer.model.loading import loader

IDS = [11, 314, 159, 265, 358, 979, 323]


def load_model(name, **settings):
    return loader.load_model(ModelSpec(str(name), **{"device": "cpu"} | settings), lambda _: None)


def get_load_error(name, **settings):
    with pytest.raises(UserError) as raised:
        load_model(name, **settings)
    return str(raised.value)


def compute_logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0, -1]


def assert_same_logits(loaded, reference, ids=IDS):
    actual, expected = (compute_logits(loaded.structure.model, ids), compute_logits(reference.eval(), ids))
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))
