"""Figures and outside text, as they are shown."""

import math
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from explorer.core.units import select_top_indices
from explorer.formatting import escape_text, format_compact, format_probability


@pytest.mark.parametrize(
    ("value", "displayed"),
    [(0.85, "0.85"), (1e-9, "1e-9"), (0.9999997, "0.9999997"), (0.996, "0.996"), (0.00099999, "1e-3")],
)
def test_probabilities_keep_their_extremes(value, displayed):
    assert format_probability(math.log(value)) == displayed


def test_probabilities_beyond_floats():
    assert (format_probability(-3e-12), format_probability(-2000)) == ("1−3e-12", "2.6e-869")


@given(st.floats(-1e30, 1e30))
def test_figures_fit_their_column(value):
    assert len(format_compact(value)) <= 6


@given(st.text(st.characters()))
def test_nothing_active_gets_through(text):
    assert not {unicodedata.category(character) for character in escape_text(text)} & {"Cc", "Cf", "Cs", "Zl", "Zp"}


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, math.nan]), max_size=200), st.integers(0, 210))
def test_rankings_keep_equals_in_order_on_any_processor(scores, count):
    order = sorted(range(len(scores)), key=lambda index: -np.nan_to_num(scores[index], nan=-1))
    assert select_top_indices(np.array(scores), count).tolist() == order[:count]
