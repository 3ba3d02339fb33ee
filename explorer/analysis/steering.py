"""The steering vectors of a run."""

from typing import TYPE_CHECKING

import numpy as np

from explorer.analysis.query import Query
from explorer.core.events import Emit
from explorer.core.runs import Interventions, Steer
from explorer.core.targets import Node
from explorer.errors import UserError

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


class SteeringVectorsQuery(Query[dict[str, np.ndarray]], frozen=True):
    """The unscaled steering vectors, keyed by target name."""

    label = "making the steering vector"
    interventions: Interventions

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> dict[str, np.ndarray]:
        vectors = {
            str(item.target): context.backend.compute_steering_vector(item.target.unit, item.change)
            for item in self.interventions
            if isinstance(item.target, Node) and isinstance(item.change, Steer)
        }
        if not vectors:
            raise UserError("Nothing is steered, so there is no vector to save. Steer a unit first.")
        return vectors
