"""Select the units to store: each layer's top rows in every order, and all measured."""

from typing import get_args

import numpy as np

from explorer.analysis.units.table import RECORDED_ROWS, Order
from explorer.core.targets import Node
from explorer.core.units import Kind, select_top_indices
from explorer.workspace.snapshot import Snapshot

MAX_STORED_ROWS = 100  # of the table as it was ordered on screen


def select_stored_units(snapshot: Snapshot) -> np.ndarray:
    layout, table, study = snapshot.layout, snapshot.table, snapshot.study
    mask = np.full(layout.size, snapshot.recorded)
    if table is None or snapshot.recorded:
        return mask
    mask[layout.get_rows(kind for kind in Kind if kind is not Kind.NEURON)] = True
    mask |= ~np.isnan(table.zeroed) | ~np.isnan(table.patched)
    targets = [edit.target for edit in snapshot.run.interventions] if snapshot.run else []
    units = [target.unit for target in targets if isinstance(target, Node)]
    mask[[layout.get_row(unit) for unit in (*units, *(study.consensus if study else ()))]] = True
    mask[list(snapshot.display.cursors.get("unit", ()))] = True
    if snapshot.state.rows is not None:
        mask[snapshot.state.rows[:MAX_STORED_ROWS]] = True
    for order in get_args(Order):
        if (values := table.get_column(order, slice(None))) is not None:
            for span in (layout.get_slice(layer, Kind.NEURON) for layer in range(layout.layer_count)):
                mask[span][select_top_indices(np.abs(values[span]), RECORDED_ROWS)] = True
    return mask
