"""A batch whose rows are variants of a run, and the application of their edits."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from explorer.core.units import Kind, Site, Unit
from explorer.model.interventions.edits import Edit, Edits, get_sender_edits
from explorer.model.interventions.path_rows import Depth, PathRow, get_frozen_sites_below, split_receivers
from explorer.model.structure.discovery import ModelStructure

_RowEdits = list[tuple[slice | int, Edit]]  # with the rows that each acts on


class Batch:
    def __init__(
        self,
        structure: ModelStructure,
        tokens: range,
        base: Edits,
        variants: Sequence[Edits] = ((),),
        output_count: int = 1,
    ) -> None:
        """Apply the edits of `base` to all rows, and each variant's edits after them."""
        self.structure, self.tokens = structure, tokens
        self.decision_index = len(tokens) - output_count  # in `tokens`
        self.main_rows: list[int] = []
        self.path_rows: list[PathRow] = []
        self.size = 0
        self._edits: dict[Site, _RowEdits] = defaultdict(list)
        self._sender_edits: dict[Site, _RowEdits] = defaultdict(list)
        self._knockouts: dict[int, _RowEdits] = defaultdict(list)
        self._variants = variants
        self._rows: np.ndarray | None = None
        self._register_edits(slice(None), base)
        shared = get_sender_edits(base)
        for edits in variants:
            self._add_variant(edits, shared + get_sender_edits(edits))
        max_depth = max((path_row.receiver.unit.depth for path_row in self.path_rows), default=None)
        self._frozen_sites = get_frozen_sites_below(structure, max_depth) if max_depth else set()
        received = (path_row.receiver.unit.site for path_row in self.path_rows)
        self.sites = {*self._edits, *self._sender_edits, *self._frozen_sites, *received}

    def defer_rows(self) -> None:
        """Create each row only at its first edit, as a copy of the unedited first row."""
        if self.path_rows or self._variants[0]:
            return
        self._rows = np.ones(2 * len(self.structure.blocks), int)
        for row, edits in enumerate(self._variants):
            self._rows[min((_get_stage_index(edit.unit.site) for edit in edits), default=-1)] = row + 1
        self._rows[-1] = self.size
        np.maximum.accumulate(self._rows, out=self._rows)

    def expand_block_input(self, layer: int, hidden: Tensor, can_broadcast: bool) -> Tensor:
        """Return `hidden` expanded to the number of rows that block `layer` needs.

        With `can_broadcast`, a single row is expanded only at its first edit within the block.
        """
        can_defer = len(hidden) == 1 and not self.path_rows and layer not in self._knockouts
        if can_defer and can_broadcast:
            return hidden
        return self._expand_rows(hidden, self._get_row_count((layer, Kind.ATTN)))

    def expand_all_rows(self, hidden: Tensor) -> Tensor:
        return self._expand_rows(hidden, self.size)

    def select_main_rows(self, values: Tensor) -> Tensor:
        return values[self.main_rows] if self.path_rows else values

    def select_outputs(self, hidden: Tensor) -> Tensor:
        """Return the main rows of `hidden`, from the decision token on."""
        return self.select_main_rows(self.expand_all_rows(hidden[:, self.decision_index :]))

    def freeze_path_rows(self, depth: Depth, values: Tensor) -> Tensor:
        """Copy each main row of `values` to its path rows whose receiver is above `depth`."""
        sources = list(range(self.size))
        for path_row in self.path_rows:
            if path_row.receiver.unit.depth > depth:
                sources[path_row.row] = path_row.variant.start
        return values[sources]

    def route_paths(self, site: Site, values: Tensor) -> Tensor:
        """Return `values` before the site's edits, with path rows frozen and receivers set."""
        if site in self._frozen_sites:
            values = self.freeze_path_rows(Unit(*site).depth, values)
        arriving = [path_row for path_row in self.path_rows if path_row.receiver.unit.site == site]
        result = values.clone() if arriving else values
        for row, variant, receiver in arriving:
            index = (self.get_token_slice(receiver.start, receiver.stop), self.structure.get_columns(receiver.unit))
            result[variant, *index] = values[row, *index]
        return result

    def apply_edits(self, site: Site, unedited: Tensor) -> Tensor:
        if site not in self._edits:
            return unedited
        return self._apply_affine(site, self._edits[site], unedited, 1.0)

    def build_affine(self, site: Site) -> tuple[np.ndarray, np.ndarray]:
        """Return the edits at `site` as factors and offsets, each rows × tokens × units × features.

        The factors have one feature, and the offsets have none if no edit has any.
        """
        return self._build_affine(site, self._edits[site], 1.0)

    def apply_sender_edits(self, site: Site, unedited: Tensor, edited: Tensor) -> Tensor:
        """Apply each sender's edit in its path row, where it overrides any other edit."""
        if site not in self._sender_edits:
            return edited
        row_edits = self._sender_edits[site]
        cleared = [(row, Edit(edit.unit, edit.start, edit.stop)) for row, edit in row_edits]
        return self._apply_affine(site, cleared, edited, 1.0) + self._apply_affine(site, row_edits, unedited, 0.0)

    def get_knockout_query(self) -> int | None:
        """Return the index in `tokens` of the query with knocked-out attention edges, or None.

        Only the decision token can have them.
        """
        edits = (edit for row_edits in self._knockouts.values() for _, edit in row_edits)
        return next((edit.start - self.tokens.start for edit in edits), None)

    def build_knockout_mask(self, layer: int) -> Tensor | None:
        """Return the mask of knocked-out edges in `layer`, rows × heads × all tokens, or None."""
        if layer not in self._knockouts:
            return None
        site = layer, Kind.HEAD
        shape = self._get_row_count(site), self.structure.points[site].count, self.tokens.stop
        mask = np.zeros(shape, bool)
        for rows, edit in self._knockouts[layer]:
            assert edit.blocked_tokens
            heads = edit.unit.index if edit.unit.kind is Kind.HEAD else slice(None)
            mask[rows, heads, edit.blocked_tokens.start : edit.blocked_tokens.stop] = True
        return torch.from_numpy(mask)

    def _add_variant(self, edits: Edits, sender_edits: Edits) -> None:
        main, receivers = self.size, split_receivers(sender_edits) if sender_edits else []
        self.main_rows.append(main)
        self.size += 1 + len(receivers)
        rows = slice(main, self.size)
        self._register_edits(rows, edits)
        for row, receiver in enumerate(receivers, main + 1):
            self.path_rows.append(PathRow(row, rows, receiver))
            for edit in filter(self._overlaps_tokens, sender_edits):
                if edit.receiver and edit.receiver.contains_receiver(receiver):
                    self._sender_edits[edit.unit.site].append((row, edit))

    def _register_edits(self, rows: slice, edits: Edits) -> None:
        for edit in filter(self._overlaps_tokens, edits):
            if edit.blocked_tokens:
                self._knockouts[edit.unit.layer].append((rows, edit))
            elif not edit.receiver:
                self._edits[edit.unit.site].append((rows, edit))

    def _overlaps_tokens(self, edit: Edit) -> bool:
        return max(edit.start, self.tokens.start) < min(edit.stop, self.tokens.stop)

    def get_token_slice(self, start: int, stop: int) -> slice:
        first, count = self.tokens.start, len(self.tokens)
        return slice(max(0, start - first), min(count, max(0, stop - first)))

    def _get_row_count(self, site: Site) -> int:
        return self.size if self._rows is None else int(self._rows[_get_stage_index(site)])

    def _expand_rows(self, values: Tensor, rows: int) -> Tensor:
        if len(values) == rows:
            return values
        if len(values) == 1 or (self._rows is None and rows % len(values)):
            return values[:1].expand(rows, -1, -1)
        if self._rows is None:  # repeat one variant's main and path rows for every variant
            return values.repeat(rows // len(values), 1, 1)
        return torch.cat([values, values[:1].expand(rows - len(values), -1, -1)])

    def _apply_affine(self, site: Site, row_edits: _RowEdits, values: Tensor, default_factor: float) -> Tensor:
        factors, offsets = self._build_affine(site, row_edits, default_factor)
        units = self._expand_rows(values, len(factors)).unflatten(2, (factors.shape[2], -1))
        units = units * torch.from_numpy(factors).to(values.device)
        if offsets.size:
            units += torch.from_numpy(offsets).to(values.device)
        return units.flatten(2)

    def _build_affine(self, site: Site, row_edits: _RowEdits, default_factor: float) -> tuple[np.ndarray, np.ndarray]:
        point = self.structure.points[site]
        shape = self._get_row_count(site), len(self.tokens), point.count
        factors = np.full((*shape, 1), default_factor, np.float32)
        has_offsets = any(edit.offset for _, edit in row_edits)
        offsets = np.zeros((*shape, point.width * has_offsets), np.float32)
        for row_index, edit in sorted(row_edits, key=lambda pair: pair[1].is_additive):
            tokens = self.get_token_slice(edit.start, edit.stop)
            if edit.is_additive:
                offsets[row_index, tokens, edit.unit.index] += self._get_offset(edit, point.width)
                continue
            factors[row_index, tokens, edit.unit.index] = edit.factor
            if has_offsets:
                offsets[row_index, tokens, edit.unit.index] = self._get_offset(edit, point.width)
        return factors, offsets

    def _get_offset(self, edit: Edit, width: int) -> np.ndarray | float:
        if not edit.offset:
            return 0.0
        values = np.frombuffer(edit.offset, np.float32).reshape(-1, width)
        if len(values) == 1:
            return values
        return values[max(0, self.tokens.start - edit.start) : self.tokens.stop - edit.start]


def _get_stage_index(site: Site) -> int:
    """Return the stage of `site`. Rows can be added at each block's input and output."""
    return 2 * site[0] + (site[1] is Kind.RESID)
