"""Separate measurement of many paths, with one batch row for all receivers of a sender."""

from collections import defaultdict

from torch import Tensor

from explorer.core.units import Kind, Site, Unit
from explorer.model.execution.grouping import EditVariant
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import Edit, Receiver
from explorer.model.interventions.hooks import ActivationObserver
from explorer.model.interventions.path_rows import Depth
from explorer.model.structure.discovery import ModelStructure

IndexedReceivers = list[tuple[int, Receiver]]  # of one sender, each with its variant's index


class ReceiverCapture(ActivationObserver):
    """Captures receivers' values. Each row after the first has one sender changed.

    Every later sublayer is frozen at the first row's output, and only a receiver's sublayer is
    computed for the other rows.
    """

    freezes_branches = True

    def __init__(self, structure: ModelStructure, rows: list[tuple[Edit, IndexedReceivers]]) -> None:
        self._receivers: dict[Site, list[tuple[int, int, Receiver]]] = defaultdict(list)
        for row, (sender, receivers) in enumerate(rows, 1):
            for index, receiver in receivers:
                clipped = receiver.replace_fields(start=max(receiver.start, sender.start))
                self._receivers[receiver.unit.site].append((row, index, clipped))
        self._depths = [sender.unit.depth for sender, _ in rows]
        self._frozen_sites = {site for site in structure.points if site[1] in (Kind.ATTN, Kind.MLP)}
        super().__init__({*self._frozen_sites, *self._receivers})
        self._varying_depths = {*self._depths, *(Unit(*site).depth for site in self._receivers)}
        self.last_layer = max(layer for layer, _ in self._receivers)
        self.variants: list[EditVariant] = []  # each path, as its receiver set to its new value

    def is_row_invariant(self, site: Site) -> bool:
        return site in self._frozen_sites and Unit(*site).depth not in self._varying_depths

    def on_activation(self, batch: Batch, site: Site, unedited: Tensor) -> Tensor:
        edited = batch.apply_edits(site, unedited)
        for row, index, receiver in self._receivers.get(site, ()):
            stop = min(receiver.stop, batch.tokens.stop)
            values = edited[row, batch.get_token_slice(receiver.start, stop)]
            offset = values[:, batch.structure.get_columns(receiver.unit)].cpu().numpy().tobytes()
            edit = Edit(receiver.unit, receiver.start, stop, 0.0, offset)
            self.variants.append(EditVariant.from_edits(index, (edit,)))
        return self.freeze_branch(batch, Unit(*site).depth, edited) if site in self._frozen_sites else edited

    def freeze_branch(self, batch: Batch, depth: Depth, values: Tensor) -> Tensor:
        source_rows = (row * (sender >= depth) for row, sender in enumerate(self._depths, 1))
        return values[[0, *source_rows][: len(values)]]
