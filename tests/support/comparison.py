"""Every instrument of a loaded model, against plain hooks on a second copy."""

import re

import numpy as np
import torch

from explorer.core.runs import ZERO, Intervention, Run, Scale
from explorer.core.targets import AttentionEdge, Node, Path, TokenSpan
from explorer.core.units import Kind, Unit
from explorer.model.backend import Backend
from explorer.model.structure.discovery import SUBLAYER_OF
from tests.support.backends import PATCH, measure_effects
from tests.support.hooked_model import IDS, OTHER, SCORED, make_scaler, make_setter

_CAPS = "(final|output).*cap|logits_soft"


def assert_close(actual, expected, description):
    expected = np.asarray(expected.detach() if torch.is_tensor(expected) else expected, dtype=float)
    error = np.abs(np.asarray(actual) - expected).max(initial=0)
    assert error <= 5e-4 * np.abs(expected).max(initial=1), f"{description} is off by {error:.1e}"


def compare_with_reference(loaded, hooked):
    """Fails at the first figure that differs. Says whether the model has direct pushes."""
    comparison = _Comparison(loaded, hooked)
    comparison.check_observations()
    comparison.check_units()
    comparison.check_places()
    comparison.check_gradients()
    comparison.check_other_tokens()
    return comparison.check_attributions()


class _Comparison:
    """Most is measured with one unit halved at every token, and another at the decision."""

    def __init__(self, loaded, hooked):
        self.backend, self.hooked = Backend(loaded, lambda _: (OTHER,)), hooked
        self.structure, self.layout = loaded.structure, loaded.info.layout
        units = [Unit(*site, self.layout.count_units(*site) // 2) for site in hooked.names]
        self.inner = [unit for unit in units if unit.kind is not Kind.RESID]
        early, *_, late = self.inner or units
        halved = Node(early, "all"), Node(late)
        self.run = Run(IDS).add_interventions(Intervention(node, Scale(0.5)) for node in halved)
        self.changes = [(early, make_scaler(0.5, slice(None))), (late, make_scaler(0.5, len(IDS) - 1))]
        self.free = [unit for unit in units if unit not in (early, late)]

    def compute_gaps(self, places, change=ZERO, run=None):
        variants, run = [[Intervention(place, change)] for place in places], run or self.run
        return measure_effects(self.backend, run, variants, SCORED) + self.backend.compute_gap(run, SCORED)

    def check_observations(self):
        assert_close(self.backend.compute_gap(Run(IDS), SCORED), self.hooked.compute_gap(), "the gap")
        lens, layers = self.backend.compute_lens(self.run, SCORED).logprobs, self.layout.layer_count
        for layer in range(layers):
            assert_close(lens[layer + 1], self.hooked.compute_lens(layer, layers - 1, self.changes), "the lens")
        attention = self.backend.compute_attention(self.run)
        for layer, weights in self.hooked.compute_attention(self.changes).items():
            # Some families return their weights before a sink has taken its share.
            actual, expected = (row / row.sum(1)[:, None] for row in (attention[layer], weights))
            assert_close(actual, expected, f"layer {layer}'s attention")
        for unit in self.free[:2]:
            values = self.hooked.get_activations(unit, self.changes).flatten(1)
            firing = values[:, 0] if unit.kind is Kind.NEURON else values.norm(dim=1)
            assert_close(self.backend.describe_unit(self.run, unit)[0], firing, f"{unit}'s firing")

    def check_units(self):
        def compute_gap(unit, change):
            return self.hooked.compute_gap([*self.changes, (unit, change)])

        for place, position in (("decision", -1), (TokenSpan(22, 24), slice(22, 25))):
            nodes = [Node(unit, place) for unit in self.free]
            expected = [compute_gap(unit, make_scaler(0, position)) for unit in self.free]
            assert_close(self.compute_gaps(nodes), expected, f"zeroing at {place}")
            alone = [self.compute_gaps([node])[0] for node in nodes[-6:]]
            assert_close(alone, expected[-6:], f"zeroing one unit at {place}")
        some = self.free[::3]
        expected = [compute_gap(unit, make_setter(self.hooked.get_activations(unit, ids=OTHER), -1)) for unit in some]
        assert_close(self.compute_gaps(map(Node, some), PATCH), expected, "patching")

    def check_places(self):
        expected = self.hooked.compute_gap(self.changes[:1], IDS[:5] + IDS[8:])
        early = Run(IDS).add_interventions(i for i in self.run.interventions if i.target.scope == "all")
        assert_close(self.compute_gaps([TokenSpan(5, 7)], run=early), expected, "removing tokens")
        for layer in self.hooked.heads:
            actual = self.compute_gaps([AttentionEdge(Unit(layer, Kind.ATTN), TokenSpan(24, 26))])
            if (expected := self.hooked.compute_masked_gap(layer, slice(24, 27), self.changes)) is not None:
                assert_close(actual, expected, f"blocking layer {layer}'s reading")
        if not self.structure.dataflow.extra_mixer_layers:
            pairs = [(self.inner[0], receiver) for receiver in self.inner[-2:]]
            actual = self.compute_gaps([Path(*map(Node, pair)) for pair in pairs], run=Run(IDS))
            assert_close(actual, [self.hooked.compute_path_gap(*pair) for pair in pairs], "a path")

    def check_gradients(self):
        slopes = [-self.hooked.compute_slope(unit, self.changes) for unit in self.free]
        rows = list(map(self.layout.get_row, self.free))
        figures = self.backend.compute_unit_statistics(self.run, SCORED, "decision", None)
        assert_close(figures["estimated"][rows], slopes, "an estimate")
        actual = self.backend.compute_token_attribution(self.run, SCORED, list(Kind), ZERO)
        assert_close(actual[rows, -1], slopes, "an estimate at a token")
        actual = self.backend.compute_gradient_x_input(self.run, SCORED)
        assert_close(actual, self.hooked.gradient_x_input(self.changes), "gradient × input")
        assert all(np.isfinite(x).all() for x in self.backend.estimate_knockout_effects(self.run, SCORED))

    def check_other_tokens(self):
        last = len(IDS) - 1
        ids = [*IDS, *(token for some in self.backend.generate_tokens(self.run, IDS, 4) for token in some)]
        logprobs = self.hooked.run_forward(self.changes, ids).logits[0, last:-1].log_softmax(-1)
        assert_close(logprobs[range(4), ids[-4:]], logprobs.amax(-1), "the reply")
        assert_close(np.concatenate([*self.backend.compute_logprobs(self.run, ids[:-1], last)]), logprobs, "certainty")
        prompts = [IDS, OTHER[:23], IDS[:2], IDS[:1]]
        expected = [self.hooked.compute_gap(ids=ids) for ids in prompts]
        assert_close(self.backend.compute_gaps(prompts, [SCORED] * 4), expected, "the gap of another prompt")

    def check_attributions(self):
        """The parts must add up to their wholes."""
        figures = self.backend.compute_unit_statistics(Run(IDS), SCORED, "decision", None)
        direct, layout = figures["direct"], self.layout
        for (layer, kind), name in self.hooked.names.items():
            if kind in SUBLAYER_OF and self.hooked.model.get_submodule(name).bias is None:
                parts, whole = (direct[layout.get_slice(layer, k)].sum() for k in (kind, SUBLAYER_OF[kind]))
                if not np.isnan(parts):
                    assert_close(parts, whole, f"the sum of L{layer}.{kind}'s direct pushes")
        sublayers = direct[layout.get_rows(SUBLAYER_OF.values())]
        rest = np.array([figures["embedding_direct"], figures["bias_direct"]], float)
        total = sublayers.sum() + rest.sum()
        settings = self.structure.config.to_dict()
        capped = any(settings[key] for key in settings if re.search(_CAPS, key))
        all_units = len(sublayers) + len(self.hooked.partners) == len(self.structure.dataflow.branches)
        if all_units and not capped and not np.isnan(total):
            assert_close(total, self.hooked.compute_gap(), "the sum of all direct pushes")
        return not np.isnan(direct).all()
