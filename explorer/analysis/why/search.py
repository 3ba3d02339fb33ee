"""The search for minimal causes: estimates choose what to remove, and probes decide."""

import random
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from explorer.analysis.why.prober import Outcome, Prober
from explorer.analysis.why.records import Cause, Explanation, Verdict
from explorer.analysis.why.text_nodes import Node
from explorer.core.scenario import TOOL_CALL

MAX_CAUSES = 3
CONTROL_COUNT = 5

_FIRST_STEPS, _MAX_STEPS = 3, 6  # leaders removed before, and after, the test without every candidate
_MIN_LEADER_SHARE = 0.2  # of the largest estimate, for the later parts of a further cause
_MAX_PUT_BACK_SIZE = 6  # a larger set is bisected first
_KEPT_LEAF_TRIES = 12
_MIN_CONTROLS = 3  # for the verdict `fragile`

Predicate = Callable[[Sequence[Node]], bool]


class CauseSearch:
    """`result` holds what has been found so far. `on_probe` is called before each probe."""

    def __init__(self, prober: Prober, on_probe: Callable[[], None]) -> None:
        self._prober, self._tree, self._on_probe = prober, prober.tree, on_probe
        self._preconditions: list[Node] = []
        self._causes: list[tuple[list[Node], Cause]] = []
        self._thinks = True
        self.result = Explanation("incomplete")

    def iter_results(self) -> Iterator[Explanation]:
        """Yield the result after each confirmed cause, and last with its verdict."""
        baseline = self._prober.run_probe((), thinks=True)
        if baseline.outcome is not Outcome.SAME:
            yield Explanation("not_reproduced", instead=self._prober.quote_reply(baseline))
            return
        # A thought repeats its cause, and is slow. It is closed at once if the option is written without it.
        self._thinks = not baseline.thought or self._prober.run_probe((), thinks=False).outcome is not Outcome.SAME
        self._add_preconditions(self._list_called_tools())
        while len(self._causes) < MAX_CAUSES and (nodes := self._find_confirmed_cause()):
            self._causes.append((self._tree.normalize_removal(nodes), self._prober.confirm_cause(nodes)))
            self._causes.sort(key=lambda entry: entry[1].token_count)
            self.result = self.result.replace_fields(causes=tuple(cause for _, cause in self._causes))
            yield self.result
        controls = self._run_controls() if self._causes else ()
        is_fragile = len(controls) >= _MIN_CONTROLS and 2 * sum(controls) > len(controls)
        verdict: Verdict = "fragile" if is_fragile else "cause" if self._causes else "no_cause"
        yield self.result.replace_fields(verdict=verdict, controls=controls)

    def _list_called_tools(self) -> list[Node]:
        decision = self._prober.target.decision
        called = decision.suboption if decision.taken == TOOL_CALL else decision.taken
        called = decision.argument.tool if decision.argument else called
        is_only_tool = called is None and len(self._tree.tools) == 1
        return [node for name, node in self._tree.tools.items() if name == called or is_only_tool]

    def _add_preconditions(self, nodes: Sequence[Node]) -> None:
        self._preconditions += nodes
        located = (node for node in self._preconditions if node in self._prober.positions)
        self.result = self.result.replace_fields(preconditions=tuple(map(self._prober.make_part, located)))

    def _get_outcome(self, nodes: Sequence[Node]) -> Outcome:
        self._on_probe()
        return self._prober.run_probe(nodes, thinks=self._thinks).outcome

    def _list_pool(self, kept_index: int = -1, cause_count: int = MAX_CAUSES) -> list[Node]:
        """Return the candidates that the model sees, besides the preconditions and the shortest causes found."""
        taken = [node for nodes, _ in self._causes[:cause_count] for node in nodes]
        taken += [node for node in self._preconditions if node.level != "tool"]
        protected = [*self._preconditions, *(inner for node in taken for inner in node.walk_nodes())]
        return [node for node in self._tree.list_removable(protected, kept_index) if node in self._prober.positions]

    def _find_confirmed_cause(self) -> list[Node]:
        while nodes := self._find_further_set() if self._causes else self._find_deciding_set():
            outcome = self._get_outcome(nodes)
            nodes = self._narrow_set(nodes, lambda subset: self._get_outcome(subset) is outcome)  # noqa: B023
            if self._prober.run_probe(nodes, thinks=True).outcome is not outcome:
                self._thinks = True  # the thought makes up for the removal, so it must be searched with one
            elif outcome is Outcome.CHANGED:
                break
            elif self._causes and len(self._tree.normalize_removal(nodes)) > 1:
                return []
            else:
                self._add_preconditions(self._tree.normalize_removal(nodes))
        return nodes

    def _find_deciding_set(self) -> list[Node]:
        """Return candidates, likeliest first, whose removal stops the option from being written, or none."""
        pool, removed = self._list_pool(), list[Node]()
        estimates: dict[Node, float] = {}
        for step in range(_MAX_STEPS):
            estimate = self._prober.estimate_effects if step < _FIRST_STEPS else self._prober.estimate_support
            estimates = estimate(removed)
            leader = _find_leader(pool, estimates)
            if (leader is None or step == _FIRST_STEPS) and self._get_outcome(pool) is Outcome.SAME:
                # A turn beside a precondition keeps one part, which the other pool tests.
                other_pool = self._list_pool(0)
                return [] if self._get_outcome(other_pool) is Outcome.SAME else other_pool
            if leader is None:
                return pool
            removed.append(leader)
            if self._get_outcome(removed) is not Outcome.SAME:
                return removed
        ranking = removed + sorted((n for n in pool if n not in removed), key=lambda node: -estimates.get(node, 0))
        return ranking[: _find_shortest_prefix([], ranking, lambda nodes: self._get_outcome(nodes) is not Outcome.SAME)]

    def _find_further_set(self) -> list[Node]:
        """Return leaders whose removal stops the option from being written, beside the known causes, or none.

        Bisection, or leaders with negligible estimates, would find sets of unrelated parts whose noise adds up.
        """
        pool, removed = self._list_pool(), list[Node]()
        for _ in range(_FIRST_STEPS):
            estimates = self._prober.estimate_support(removed)
            leader = _find_leader(pool, estimates)
            if leader is None or (removed and estimates[leader] < _MIN_LEADER_SHARE * max(estimates.values())):
                break
            removed.append(leader)
            for nodes in ([leader], removed):  # an earlier leader's removal can undo this one's effect
                if self._get_outcome(nodes) is not Outcome.SAME:
                    return nodes
        return []

    def _narrow_set(self, nodes: list[Node], holds: Predicate) -> list[Node]:
        """Return a subset of `nodes`, or of their smaller parts, on which `holds` is true and none can be put back."""
        if len(nodes) > _MAX_PUT_BACK_SIZE:  # all items of a result count as its call
            outermost = self._tree.normalize_removal(nodes)
            ranks = {node: rank for rank, node in enumerate(nodes)}
            nodes = sorted(outermost, key=lambda node: min(ranks.get(n, len(ranks)) for n in node.walk_nodes()))
        nodes, estimates = _minimize_set(nodes, holds), self._prober.estimate_effects(())
        pending, available = list(nodes), {*self._list_pool(), *self._list_pool(0)}
        while pending:
            node = pending.pop()
            inner = [part for part in node.walk_nodes() if part is not node and part in available]
            inner.sort(key=lambda part: -estimates.get(part, 0))
            others = [other for other in nodes if other is not node]
            subsets = (others + subset for subset in self._list_inner_subsets(node, inner)) if node in nodes else ()
            if subset := next(filter(holds, subsets), None):
                nodes = _minimize_set(subset, holds)
                pending += [part for part in nodes if part in inner]
        return nodes

    def _list_inner_subsets(self, node: Node, inner: list[Node]) -> list[list[Node]]:
        """Return the sets to try in place of `node`, given its parts `inner`, likeliest first."""
        if len(inner) <= _MAX_PUT_BACK_SIZE or not self._tree.make_removal_test(inner)(node):
            return [inner] * bool(inner)
        # Removing every part removes the node. If it matters only that the node is there at all,
        # each part would be bisected in vain.
        leaves = [part for part in inner if not any(n.is_candidate for n in islice(part.walk_nodes(), 1, None))]
        removable = (set(self._tree.list_removable([leaf])) for leaf in leaves[: -_KEPT_LEAF_TRIES - 1 : -1])
        return [[part for part in inner if part in allowed] for allowed in removable]

    def _run_controls(self) -> tuple[bool, ...]:
        """Return whether each random removal, of as many parts as the shortest cause, changes the decision.

        The other causes can be drawn: they were selected for changing it, so omitting them would hide a close call.
        """
        pool, size, rng = self._list_pool(cause_count=1), len(self._causes[0][0]), random.Random(0)
        draws = (rng.sample(pool, size) for _ in range(10 * CONTROL_COUNT * (len(pool) >= size)))
        samples = list({frozenset(nodes): nodes for nodes in draws}.values())[:CONTROL_COUNT]
        return tuple(self._get_outcome(nodes) is Outcome.CHANGED for nodes in samples)


def _find_leader(pool: list[Node], estimates: dict[Node, float]) -> Node | None:
    return max(filter(estimates.__contains__, pool), key=estimates.__getitem__, default=None)


def _minimize_set(nodes: list[Node], holds: Predicate) -> list[Node]:
    """Return a subset of `nodes` on which `holds` is true, and false once any one node is put back."""
    if len(nodes) > _MAX_PUT_BACK_SIZE:
        core: list[Node] = []
        while nodes and not (core and holds(core)):
            length = _find_shortest_prefix(core, nodes, holds)
            core, nodes = [nodes[length - 1], *core], nodes[: length - 1]
        nodes = core
    # Removals interact, so a node that was needed may no longer be once another is put back.
    while True:
        subsets = ([other for other in nodes if other is not node] for node in nodes)
        if not (smaller := next((subset for subset in subsets if subset and holds(subset)), None)):
            return nodes
        nodes = smaller


def _find_shortest_prefix(given: list[Node], nodes: list[Node], holds: Predicate) -> int:
    """Return a length at which `holds` becomes true of `given` and a prefix of `nodes`. It must be true of all."""
    return 1 + bisect_left(range(1, len(nodes)), True, key=lambda length: holds(given + nodes[:length]))
