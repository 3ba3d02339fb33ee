"""Generated sentences in which one of two names must come next."""

import random
from itertools import product

NAMES = [" Mary", " John", " Tom", " James", " Dan", " Sid", " Martin", " Amy", " Anna", " Paul"]

_FORM = "When{0} and{1} went to the {place},{giver} gave the {thing} to"
_PLACES = ["shops", "park", "school", "office", "station", "garden"]
_THINGS = ["bag", "book", "ball", "drink", "ring", "snack"]


def generate_name_sentences(count, names, seed=0):
    """Sentences, each with its right and wrong name.

    They come in fours, with both orders and both givers, so that a name's own pull cancels.
    """
    rng = random.Random(seed)
    for _ in range(count // 4):
        pair = rng.sample(names, 2)
        words = {"place": rng.choice(_PLACES), "thing": rng.choice(_THINGS)}
        for order, (right, wrong) in product([pair, pair[::-1]], repeat=2):
            yield "<|endoftext|>" + _FORM.format(*order, giver=wrong, **words), right, wrong
