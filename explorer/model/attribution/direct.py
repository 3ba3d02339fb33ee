"""Direct logit attribution: each unit's effect through the residual stream alone.

The blocks are rerun with every sublayer returning its recorded output and every norm's scale
frozen. What remains is the model's own residual arithmetic, including multipliers and post-norms.
Its gradient is the direction in which each sublayer's output changes the gap. If that arithmetic is
not linear, direct attribution is undefined and the result is NaN.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from explorer.core.runs import TokenPair
from explorer.core.units import Kind, Site, Unit
from explorer.model.execution.activation_cache import ActivationCache
from explorer.model.execution.output import OutputHead
from explorer.model.execution.runner import Runner
from explorer.model.interventions.edits import Edits
from explorer.model.interventions.hook_dispatch import Handler
from explorer.model.kernels.linear import compute_product, get_weight, split_weight
from explorer.model.structure import norms
from explorer.model.structure.discovery import SUBLAYER_OF
from explorer.model.structure.features import FeatureLayout
from explorer.model.structure.forward_trace import is_affine
from explorer.model.structure.module_adapters import transform_output

_column_scales: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()
_is_affine_by_model: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class DirectAttribution(NamedTuple):
    direct: np.ndarray  # rows × features, for a value of 1
    loudness: np.ndarray  # likewise; NaN for all but neurons
    embedding: float
    bias: float


class _DirectPath:
    """A differentiable forward pass in which no sublayer depends on its input."""

    def __init__(self, output: OutputHead, runner: Runner, batch: Sequence[Edits], recorded: ActivationCache) -> None:
        self.output, self.structure, self._runner = output, output.structure, runner
        dataflow = self.structure.dataflow
        self.normed: dict[nn.Module, Tensor] = {}
        handlers: dict[nn.Module, Handler] = {
            **{norm: partial(self._apply_frozen_norm, norm) for norm in dataflow.norms},
            **dict.fromkeys(dataflow.branches, partial(transform_output, Tensor.detach)),
        }
        for site, point in self.structure.points.items():
            if site[1] in SUBLAYER_OF.values():
                handlers.pop(point.source, None)
                handlers.pop(point.partner or point.source, None)
                handlers[point.module] = partial(_replay_output, recorded, site)
        self.activations = runner.run_with_grad(batch, handlers)
        self.final_residual = self.activations.outputs
        final = dataflow.final_norm
        self.output_handlers = {final: partial(self._apply_frozen_norm, final)} if final else {}

    def _apply_frozen_norm(self, norm: nn.Module, forward: Any, x: Tensor) -> Tensor:
        self.normed[norm] = norms.apply_frozen_norm(norm, forward, x).requires_grad_()
        return self.normed[norm].clone()

    @property
    def is_defined(self) -> bool:
        model = self.structure.model
        if self.structure.dataflow.extra_mixer_layers and not self._runner.has_prefix:
            return False  # one token alone cannot reproduce the extra mixer's output
        if model not in _is_affine_by_model:
            with torch.enable_grad():
                _is_affine_by_model[model] = is_affine(
                    self.output.compute_unembedding_input(self.final_residual, self.output_handlers)
                )
        return _is_affine_by_model[model]


def compute_direct_logit_attribution(
    output: OutputHead,
    features: FeatureLayout,
    runner: Runner,
    batch: Sequence[Edits],
    recorded: ActivationCache,
    pair: TokenPair,
) -> DirectAttribution:
    structure, final_norm = output.structure, output.structure.dataflow.final_norm
    unknown = np.full((len(batch), features.size), np.nan, np.float32)
    with torch.enable_grad():
        path = _DirectPath(output, runner, batch, recorded)
        if not path.is_defined:
            return DirectAttribution(unknown, unknown, np.nan, np.nan)
        gaps = output.compute_gaps(path.final_residual, pair, path.output_handlers)
        outputs = {site: x for site, x in path.activations.unedited.items() if site[1] not in SUBLAYER_OF}
        sources: dict[Any, Tensor] = {None: path.activations.residuals[0], **outputs, **path.normed}
        raw_gradients = torch.autograd.grad(gaps.sum(), [*sources.values()], materialize_grads=True)
    gradients = {key: gradient.flatten(1) for key, gradient in zip(sources, raw_gradients, strict=True)}
    direct, loudness = {}, {}
    for site in features.sites:
        point = structure.points[site]
        undefined = path.final_residual.new_full((len(batch), point.count * point.width), torch.nan)
        direct[site], loudness[site] = gradients.get(site, undefined), undefined
        if site in structure.dataflow.projections:
            output_gradient = gradients[site[0], SUBLAYER_OF[site[1]]]
            if site[1] is Kind.NEURON and final_norm and output_gradient.shape == gradients[final_norm].shape:
                direct[site], loudness[site] = _compute_neuron_attribution(
                    point.source, output_gradient, final_norm, gradients[final_norm]
                )
            else:
                direct[site] = compute_product(output_gradient, get_weight(point.source).t())
    embedding = (gradients[None][0] * sources[None][0].detach()).sum()
    zeros = torch.zeros_like(path.final_residual[:1])
    bias = np.nan if structure.dataflow.adds_constants else float(output.compute_gaps(zeros, pair))
    for norm in path.normed.keys() - {final_norm}:  # norms on the residual stream add their biases
        bias += float(gradients[norm][0] @ norms.Norm.from_module(norm, gradients[norm]).bias)
    return DirectAttribution(features.flatten_sites(direct), features.flatten_sites(loudness), float(embedding), bias)


def compute_logit_shifts(output: OutputHead, runner: Runner, edits: Edits, unit: Unit, value: Tensor) -> Tensor | None:
    """Return the mean-centered direct effect of `value` at `unit` on every token's logit."""
    structure, dataflow = output.structure, output.structure.dataflow
    point = structure.points[unit.site]
    if unit.kind in SUBLAYER_OF:
        if unit.site not in dataflow.projections:
            return None
        value = get_weight(point.source)[:, structure.get_columns(unit)].float() @ value
    with torch.enable_grad():
        path = _DirectPath(output, runner, [edits], runner.get_activations(edits))
        if not path.is_defined:
            return None
        source = path.activations.unedited[unit.layer, SUBLAYER_OF.get(unit.kind, unit.kind)]
        # The path is linear, so differentiating its backward pass runs it forward on `value`.
        dual = torch.zeros_like(path.final_residual, requires_grad=True)
        (vjp,) = torch.autograd.grad(path.final_residual, source, dual, create_graph=True)
        (jvp,) = torch.autograd.grad(vjp, dual, value.view_as(vjp))
    output_handlers: dict[nn.Module, Handler] = {}
    if dataflow.final_norm:
        final_residual = path.final_residual[:, 0].detach()
        norm = norms.Norm.from_module(dataflow.final_norm, final_residual)
        output_handlers[dataflow.final_norm] = lambda _, x: (
            norm.gain * norm.center_input(x) * norm.compute_scale(final_residual)
        )
    shifted, baseline = output.compute_unembedding_input(torch.cat([jvp, torch.zeros_like(jvp)]), output_handlers)
    unembedding = get_weight(structure.unembedding)
    shifts = compute_product((shifted - baseline).to(unembedding.device), unembedding)[0]
    return shifts - shifts.mean()


def _compute_neuron_attribution(
    down: nn.Module, output_gradient: Tensor, final_norm: nn.Module, difference: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the neurons' direct attribution and loudness from a single matrix product."""
    norm = norms.Norm.from_module(final_norm, difference)
    directions = torch.cat([output_gradient, norm.pull_back_direction(difference).to(output_gradient.device)])
    direct, unscaled = compute_product(directions, get_weight(down).t()).chunk(2)
    return direct, unscaled * _get_column_scales(down, norm) + (difference @ norm.bias[:, None]).to(unscaled.device)


def _replay_output(recorded: ActivationCache, site: Site, *_: Any, **__: Any) -> Any:
    output, extra_outputs = (recorded.unedited[site].detach().requires_grad_(), recorded.extra_outputs[site])
    return output if extra_outputs is None else (output, *extra_outputs)


def _get_column_scales(down: nn.Module, norm: norms.Norm) -> Tensor:
    """Return the scale that `norm` gives each neuron's output direction in isolation."""
    if down not in _column_scales:
        columns = split_weight(get_weight(down).t())
        _column_scales[down] = torch.cat([norm.compute_scale(block.float())[:, 0] for block in columns])
    return _column_scales[down]
