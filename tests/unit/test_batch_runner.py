"""The experiments' batch loop and checkpoint, with queries that need no model."""

from types import SimpleNamespace

import numpy as np
import pytest

from explorer.core.events import PreemptionPoint, Progress
from explorer.core.scenario import Prompt, Scenario
from explorer.errors import UserError
from explorer.experiments.checkpoint import Checkpoint
from explorer.experiments.runner import BatchRunner

MODEL = SimpleNamespace(revision="r", is_rounded=False)
BATCHES = [(0, 1), (2, 3), (4,)]


def make_checkpoint(date="2001-01-01"):
    return Checkpoint(MODEL, [Prompt("a", Scenario(date=date))], 0)


def compute_outputs(batch):
    return [(index**2, np.full(2, index)) for index in batch]


def test_records_are_ordered_and_only_unfinished_batches_run_again():
    events, submitted = [], []

    def map_last_then_interrupt(batches):
        yield 2, compute_outputs(list(batches)[2])
        raise KeyboardInterrupt

    def map_in_reverse(batches):
        submitted.extend(batches)
        return reversed(list(enumerate(map(compute_outputs, submitted))))

    with (checkpoint := make_checkpoint()).acquire_lock():
        runner = BatchRunner(map_last_then_interrupt, lambda _: None, checkpoint)
        with pytest.raises(KeyboardInterrupt):
            list(runner.run_stage("squares", "squaring", BATCHES, tuple, int))
        runner = BatchRunner(map_in_reverse, events.append, checkpoint)
        assert list(runner.run_stage("squares", "squaring", BATCHES, tuple, int)) == [0, 1, 4, 9, 16]
        assert runner.load_array("squares", 4).tolist() == [4, 4]
    assert submitted == BATCHES[:2]
    assert events == [*(Progress("squaring", done, 5) for done in (1, 3, 5)), PreemptionPoint()]


def test_a_checkpoint_is_exclusive_and_restores_the_date_of_its_first_run():
    first, later = make_checkpoint(), make_checkpoint("2001-01-02")
    with first.acquire_lock():
        inputs = first.restore_dates()
        with pytest.raises(UserError, match="already running"), later.acquire_lock():
            pass
    with later.acquire_lock():
        assert later.restore_dates() == inputs
    first.delete_files()
    with later.acquire_lock():
        assert later.restore_dates()[0].scenario.date == "2001-01-02"
