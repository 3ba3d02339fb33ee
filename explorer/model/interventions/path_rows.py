"""Path patching with extra batch rows.

A variant with paths takes one extra row, a *path row*, for each receiver. Below its receiver, a
path row copies every sublayer's output from the variant's main row, so its senders' changes
propagate through the residual stream alone. The receiver's value is then copied to the main row.
One forward pass thus resolves all paths, lowest first, and gradients flow through them.
"""

from itertools import pairwise
from typing import NamedTuple

from torch import nn

from explorer.core.units import Site, Unit
from explorer.errors import UserError
from explorer.model.interventions.edits import Edits, Receiver
from explorer.model.structure.discovery import SUBLAYER_OF, ModelStructure

Depth = tuple[int, float]  # as of a unit


class PathRow(NamedTuple):
    row: int
    variant: slice  # its rows, of which the first is the main one
    receiver: Receiver


def split_receivers(sender_edits: Edits) -> list[Receiver]:
    """Return the receivers of `sender_edits`, split where their token ranges overlap.

    Each unit and token then has one path row for all of its senders.
    """
    receivers = {edit.receiver for edit in sender_edits if edit.receiver}
    cuts = sorted({(receiver.unit, end) for receiver in receivers for end in (receiver.start, receiver.stop)})
    pieces = (Receiver(unit, a, b) for (unit, a), (other, b) in pairwise(cuts) if unit == other)
    return [piece for piece in pieces if any(receiver.contains_receiver(piece) for receiver in receivers)]


def get_frozen_sites(structure: ModelStructure) -> list[Site]:
    """Return the site at which each sublayer is frozen.

    This is its heads or neurons if it has them, since those may be senders.
    """
    sites = (
        (layer, inner if (layer, inner) in structure.points else outer)
        for layer in range(len(structure.blocks))
        for inner, outer in SUBLAYER_OF.items()
    )
    return [site for site in sites if site in structure.points]


def get_frozen_sites_below(structure: ModelStructure, depth: Depth) -> set[Site]:
    return {site for site in get_frozen_sites(structure) if Unit(*site).depth < depth}


def find_non_unit_branches(structure: ModelStructure) -> dict[nn.Module, Depth]:
    """Return the depth of each branch that is not a unit but must also be frozen."""
    outputs = (site for site in structure.points if site[1] in SUBLAYER_OF.values())
    named = {
        module: Unit(*site).depth
        for site in outputs
        for module in (structure.points[site].source, structure.points[site].partner)
        if module is not None
    }
    branches = structure.dataflow.branches
    if structure.dataflow.extra_mixer_layers or len(set(branches)) < len(branches):
        raise UserError(
            "This model has no paths: it has a further or shared sublayer, which is not a unit and "
            "cannot be held still. Act on the units themselves."
        )
    if len(named) == len(branches):
        return {}
    depths: dict[nn.Module, Depth] = {}
    for layer, block in enumerate(structure.blocks):
        stage = -1
        for branch in filter(set(block.modules()).__contains__, branches):
            if branch in named:
                stage = named[branch][1]
            else:
                depths[branch] = layer, stage + 0.5
    return depths
