"""Hook handlers that apply a batch's edits and report activations to an observer."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor, nn

from explorer.core.units import Kind, Site
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import INPUT_SITE, UNBOUNDED
from explorer.model.interventions.hook_dispatch import Handler, Handlers
from explorer.model.interventions.path_rows import Depth, find_non_unit_branches
from explorer.model.kernels import attention, eager_attention
from explorer.model.kernels.attention import AttentionFocus
from explorer.model.structure import module_adapters
from explorer.model.structure.module_adapters import Transform, transform_output

_FocusGetter = Callable[[int | None], AttentionFocus | None]
FocusInstaller = Callable[[dict[nn.Module, Handler], dict[int, nn.Module], _FocusGetter], None]


class ActivationObserver:
    """Receives the activations at `sites`. This base class records none."""

    differentiable = False
    records_attention = False
    freezes_branches = False  # whether `freeze_branch` is needed without path rows
    last_layer = UNBOUNDED  # the blocks above this one need not run

    def __init__(self, sites: Collection[Site] = ()) -> None:
        self.sites = sites
        self.extra_outputs: dict[Site, tuple[Any, ...] | None] = {}  # the modules' other outputs

    def get_gates(self, batch: Batch) -> dict[int, list[Tensor]]:
        """Return, by layer, the tensors that it adds to the graph and needs gradients for."""
        return {}

    def is_row_invariant(self, site: Site) -> bool:
        """Return whether the first row's output can replace all rows' at the sublayer `site`."""
        return False

    def on_activation(self, batch: Batch, site: Site, unedited: Tensor) -> Tensor:
        """Receive the unedited tensor at `site`, and return the one that the model uses next."""
        return batch.apply_edits(site, unedited)

    def freeze_branch(self, batch: Batch, depth: Depth, values: Tensor) -> Tensor:
        """Return the output of a sublayer that is not a unit, frozen for path patching."""
        return batch.freeze_path_rows(depth, values)

    def on_attention(self, layer: int, weights: Tensor) -> None:
        """Receive the decision's attention `weights` in `layer`, rows × heads × tokens."""


class ActivationCapture(ActivationObserver):
    """Stores the first row's unedited or edited tensors by site, each tokens × features."""

    def __init__(self, unedited: Collection[Site] = (), edited: Collection[Site] = ()) -> None:
        super().__init__({*unedited, *edited})
        self._unedited_sites = set(unedited)
        self.unedited: dict[Site, Tensor] = {}
        self.edited: dict[Site, Tensor] = {}

    def on_activation(self, batch: Batch, site: Site, unedited: Tensor) -> Tensor:
        edited = batch.apply_edits(site, unedited)
        if site in self._unedited_sites:
            self.unedited[site] = unedited[0]
        self.edited[site] = edited[0]
        return edited


def add_registered_focus(
    handlers: dict[nn.Module, Handler], modules: dict[int, nn.Module], get_focus: _FocusGetter
) -> None:
    """Pass each layer's focus to the registered attention function."""
    layers = {module: layer for layer, module in modules.items()}
    handlers[attention.FOCUS] = lambda _, module: get_focus(layers.get(module))


def add_eager_focus(handlers: dict[nn.Module, Handler], modules: dict[int, nn.Module], get_focus: _FocusGetter) -> None:
    """Apply each layer's focus at the softmax of the model's own attention code."""
    for layer, module in modules.items():
        if focus := get_focus(layer):
            add_handler(handlers, module, partial(eager_attention.run_with_focus, focus), inside=True)


def build_handlers(
    batch: Batch,
    observer: ActivationObserver,
    overrides: Handlers | None = None,
    add_focus: FocusInstaller = add_registered_focus,
) -> dict[nn.Module, Handler]:
    """Return the handlers that apply the edits of `batch` and notify the observer.

    The handlers in `overrides` replace their modules' forward methods. Their results are edited and
    observed in the same way. `add_focus` must match the model's attention implementation.
    """
    structure, result = batch.structure, dict(overrides or {})
    for site in batch.sites.union(observer.sites) - {INPUT_SITE}:
        point = structure.points[site]
        transform = partial(_transform_activation, batch, observer if site in observer.sites else None, site)
        handler = (
            partial(_transform_input, transform)
            if point.at_input
            else partial(_transform_site_output, transform, observer, site)
        )
        add_handler(result, point.module, handler)
    if batch.path_rows or observer.freezes_branches:
        for branch, depth in find_non_unit_branches(structure).items():
            add_handler(result, branch, partial(transform_output, partial(observer.freeze_branch, batch, depth)))
    if INPUT_SITE in observer.sites:
        add_handler(
            result,
            structure.blocks[0],
            partial(module_adapters.transform_input, partial(_observe_input, batch, observer)),
        )
    if observer.records_attention or batch.get_knockout_query() is not None:
        get_focus = partial(_make_focus, batch, observer, batch.get_knockout_query())
        add_focus(result, structure.dataflow.attentions, get_focus)
    return result


def add_handler(handlers: dict[nn.Module, Handler], module: nn.Module, handler: Handler, inside: bool = False) -> None:
    """Add `handler` for `module`, around any existing handler, or within it if `inside`."""
    pair = (handlers.get(module), handler) if inside else (handler, handlers.get(module))
    handlers[module] = partial(_call_nested, *pair) if module in handlers else handler


def _call_nested(outer: Any, inner: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    return outer(partial(inner, forward), *args, **kwargs)


def _transform_activation(batch: Batch, observer: ActivationObserver | None, site: Site, values: Tensor) -> Tensor:
    unedited = batch.route_paths(site, values) if batch.path_rows else values
    edited = observer.on_activation(batch, site, unedited) if observer else batch.apply_edits(site, unedited)
    return batch.apply_sender_edits(site, unedited, edited)


def _observe_input(batch: Batch, observer: ActivationObserver, hidden: Tensor) -> Tensor:
    stream = batch.structure.dataflow.stream
    return stream.to_native(observer.on_activation(batch, INPUT_SITE, stream.to_canonical(hidden))).clone()


def _make_focus(
    batch: Batch, observer: ActivationObserver, knockout_query: int | None, layer: int | None
) -> AttentionFocus | None:
    if layer is None or (layer, Kind.HEAD) not in batch.structure.points:
        return None
    blocked = batch.build_knockout_mask(layer)
    on_weights = partial(observer.on_attention, layer) if observer.records_attention else None
    if blocked is None and on_weights is None:
        return None
    query = batch.decision_index if knockout_query is None else knockout_query
    return AttentionFocus(layer, batch.structure.points[layer, Kind.HEAD].count, query, blocked, on_weights)


def _transform_input(transform: Transform, forward: Callable[..., Any], values: Tensor) -> Any:
    return forward(transform(values))


def _transform_site_output(
    transform: Transform,
    observer: ActivationObserver,
    site: Site,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    output = forward(*args, **kwargs)
    if isinstance(output, tuple):
        # Only their number matters later, and an attention's weights can be large.
        observer.extra_outputs[site] = (None,) * (len(output) - 1)
        return transform(output[0]), *output[1:]
    observer.extra_outputs[site] = None
    return transform(output)
