"""The parameters of pane 4's unit table, taken from the display."""

from functools import lru_cache

import numpy as np

from explorer.analysis.units.analysis import UnitsAnalysis
from explorer.analysis.units.table import Table
from explorer.state import tokens
from explorer.workspace.snapshot import Snapshot


@lru_cache(4)
def get_units_analysis(snapshot: Snapshot) -> UnitsAnalysis:
    display, study = snapshot.display, snapshot.study
    listing = display.views.get("units", "neurons")
    return UnitsAnalysis(
        listing,
        display.layer,
        display.whole_model,
        tokens.get_table_span(snapshot),
        display.order,
        display.side,
        study.consensus if study and listing == "consensus" else (),
        snapshot.state.rows,
    )


def get_listed_rows(snapshot: Snapshot) -> np.ndarray:
    return get_units_analysis(snapshot).list_rows(snapshot)


def get_displayed_table(snapshot: Snapshot) -> Table | None:
    return get_units_analysis(snapshot).get_table(snapshot)
