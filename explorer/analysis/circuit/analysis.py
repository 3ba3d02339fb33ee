"""Finding a circuit, or measuring a given set of heads as one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.circuit.queries import Circuit, CircuitQuery, is_circuit_node
from explorer.analysis.circuit.result import CircuitResult, describe_circuit, get_path_shares
from explorer.analysis.circuit.roles import HeadRole, HeadRoleQuery
from explorer.analysis.subject import Subject
from explorer.analysis.tracing import normalize_node
from explorer.core.runs import Run, get_removed_positions
from explorer.core.targets import Node, get_node_position
from explorer.errors import UserError

MAX_CIRCUIT_NODES = 60  # paths grow with the square


class CircuitAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"circuit": CircuitQuery, "role": HeadRoleQuery}
    uses_contrast_stats = True
    nodes: tuple[Node, ...] | None = None  # None: find them
    run: Run | None = None  # in place of the subject's, in which the circuit may be isolated

    def build_query(self, subject: Subject) -> CircuitQuery | None:
        """Return the query that finds the circuit, or that measures `nodes` if they differ."""
        if subject.run is None or subject.contrast is None:
            return None
        search = CircuitQuery(self.run or subject.run, subject.scored, subject.contrast)
        found = subject.get_result(search)
        if self.nodes is None or (found and set(found.nodes) == set(self.nodes)):
            return search
        return search.replace_fields(nodes=self.nodes)

    def list_queries(self, subject: Subject) -> RequiredQueries:
        return [self.build_query(subject)]

    def list_role_queries(self, subject: Subject, nodes: Iterable[Node]) -> list[HeadRoleQuery]:
        """Return the role queries of `nodes` on tokens that are not removed, once measured."""
        query, length = self.build_query(subject), len(subject.pieces)
        if query is None or not subject.results.has_complete_result(query):
            return []
        removed = get_removed_positions(query.run)
        return [HeadRoleQuery(query.run, node) for node in nodes if get_node_position(node, length) not in removed]

    def get_circuit(self, subject: Subject) -> Circuit | None:
        return subject.get_result(self.build_query(subject))

    def get_role(self, subject: Subject, node: Node) -> HeadRole | None:
        run = self.run or subject.run
        return subject.get_result(run and subject.contrast and HeadRoleQuery(run, node))

    def to_result(self, subject: Subject) -> CircuitResult | None:
        circuit = self.get_circuit(subject)
        return circuit and CircuitResult.from_circuit(subject, circuit)

    def to_json(self, subject: Subject) -> JsonObject:
        if (circuit := self.get_circuit(subject)) is None:
            return {}
        score, shares = circuit.score, get_path_shares(circuit)
        data = {
            "nodes": list(map(str, circuit.nodes)),
            "paths": [
                {"place": str(path), "effect": effect, "lost": shares[path]} for path, effect in circuit.paths or ()
            ],
            "kept": score.kept,
            "lost": score.lost,
            "verdict": score.verdict,
            "curve": circuit.curve,
            "roles": {str(node): self.get_role(subject, node) for node in circuit.nodes},
        }
        return {"circuit": data}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        if circuit := self.get_circuit(subject):
            leaders = ", ".join(map(str, circuit.nodes[:5]))
            yield (
                "Which heads",
                describe_circuit(subject, circuit)
                + f" They are led by {leaders}." * bool(leaders)
                + " Paths by way of MLPs are left out; tracing a head shows them.",
            )


def validate_members(subject: Subject, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Return `nodes` normalized and without duplicates, or raise `UserError`."""
    if not 0 < len(nodes) <= MAX_CIRCUIT_NODES:
        raise UserError(f"Give from 1 to {MAX_CIRCUIT_NODES} heads, such as L5.H5@10.")
    return tuple(dict.fromkeys(validate_node(subject, node) for node in nodes))


def validate_node(subject: Subject, node: Node) -> Node:
    node.validate_target(subject.layout, len(subject.pieces))
    if not is_circuit_node(node):
        raise UserError(f"A circuit holds heads at single tokens, such as L5.H5@10, not {node}.")
    return normalize_node(subject, node)
