"""Maps, traces and circuits."""

from collections.abc import Iterable
from typing import Self

from explorer.analysis.circuit.analysis import validate_members
from explorer.analysis.circuit.result import CircuitResult
from explorer.analysis.maps.analysis import MapAnalysis
from explorer.analysis.maps.cells import parse_map_kind
from explorer.analysis.subject import Subject
from explorer.analysis.tracing import TraceAnalysis, parse_endpoint
from explorer.analysis.units.analysis import UnitsAnalysis
from explorer.api.arguments import to_text_tuple
from explorer.api.base import ChoiceBase
from explorer.core.targets import Node, TokenSpan
from explorer.errors import UserError, require_value
from explorer.figures.result import Result
from explorer.workspace.circuits import build_circuit_analysis, isolate_nodes

_MISSING_CONTRAST = "A circuit needs contrast prompts. Give some with `contrast=`."


class CircuitsMixin(ChoiceBase):
    def map(self, kind: str = "resid") -> Result:
        """Layers × tokens for "resid", "attn" and "mlp"; layers × heads for "heads".

        Each is the measured effect of patching or, with no contrast, of zeroing.
        """
        return self._compute_result(MapAnalysis(parse_map_kind(kind), exhaustive=True))

    def units_at(self, token: int, layer: int | None = None, *, heads: bool = False) -> Result:
        """Return the neurons or `heads` at `token`, in `layer` or by default in all layers.

        The top units are measured.
        """
        if not 0 <= token <= (last := len(self._compute_snapshot().pieces) - 1):
            raise UserError(f"There is no token {token}: they are 0 to {last}.")
        listing, span = ("heads" if heads else "neurons", TokenSpan(token, token) if token < last else None)
        return self._compute_result(
            UnitsAnalysis(listing, self._validate_layer(layer), whole_model=layer is None, span=span)
        )

    def trace(self, place: str) -> Result:
        """Return the paths into and out of `place`, strongest first. "OUT" is the logits."""
        return self._compute_result(TraceAnalysis.from_target(self._compute_snapshot(), parse_endpoint(place)))

    def circuit(self, nodes: Iterable[str] | None = None) -> CircuitResult:
        """Find the circuit, or measure the one made of `nodes`, such as "L5.H5@10"."""
        snapshot = self._require_contrast(_MISSING_CONTRAST)
        analysis = build_circuit_analysis(snapshot, None if nodes is None else _parse_nodes(snapshot, nodes))
        return require_value(analysis.to_result(self._run_analysis(analysis)))

    def keep_only(self, nodes: Iterable[str]) -> Self:
        """Return a choice with every head outside `nodes` patched at every token."""
        snapshot = self._require_contrast(_MISSING_CONTRAST)
        return self._apply_result(isolate_nodes(snapshot, _parse_nodes(snapshot, nodes)))


def _parse_nodes(subject: Subject, names: Iterable[str]) -> tuple[Node, ...]:
    return validate_members(subject, [Node.from_string(name) for name in to_text_tuple(names)])
