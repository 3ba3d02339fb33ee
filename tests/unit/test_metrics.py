"""A metric's stored form, and the numerical stability of a span's log-odds."""

from decimal import Decimal, localcontext
from math import prod

import msgspec
import pytest
import torch

from explorer.analysis.lens import LogitLensQuery
from explorer.core.runs import Run
from explorer.model.execution.output import _join_log_odds


@pytest.mark.parametrize(
    ("metric", "stored"), [((4, 5), "[4,5]"), ((None, 5), "[null,5]"), (((4, 5, 6), None), "[[4,5,6],null]")]
)
def test_a_stored_query_holds_a_pair_or_a_span(metric, stored):
    query = LogitLensQuery(Run((1, 2)), metric)
    encoded = msgspec.json.encode(query)
    assert f'"scored":{stored}' in encoded.decode()
    assert {msgspec.json.decode(encoded, type=LogitLensQuery)} == {query}


@pytest.mark.parametrize("log_odds", [(0.5, -1, 2), (20, 25), (200, 150, 300), (-200, 200, -300)])
def test_a_spans_log_odds_and_gradient_are_accurate_at_any_probability(log_odds):
    with localcontext(prec=400):
        probabilities = [1 / (1 + Decimal(-value).exp()) for value in log_odds]
        joint = prod(probabilities)
        expected = float((joint / (1 - joint)).ln())
        expected_gradient = [float((1 - p) / (1 - joint)) for p in probabilities]
    inputs = torch.tensor([log_odds], dtype=torch.float32, requires_grad=True)
    actual = _join_log_odds(inputs)
    actual.backward()
    assert actual.item() == pytest.approx(expected, rel=1e-6)
    assert inputs.grad[0].tolist() == pytest.approx(expected_gradient, abs=1e-5)
