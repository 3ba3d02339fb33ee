"""Ordinary torch hooks on an untouched model of any family. It runs none of the product's code."""

from contextlib import ExitStack

import torch

from explorer.core.units import Kind, Unit

# Longer than any window here, and of a length that no other axis has.
IDS = tuple(3 + (37 * index * index + 11 * index) % 97 for index in range(29))
OTHER = (*IDS[:20], *reversed(IDS[20:]))
SCORED = (17, 42)


class HookedModel:
    """`names` gives the module of each (layer, kind), and `heads` each layer's number of heads.

    A site's module in `partners` gives an output that the model adds to that of its own. With
    `residual_inside`, sublayers add their second argument, the residual, to their output.
    """

    def __init__(self, model, names, heads, partners=None, residual_inside=False):
        self.model = model.requires_grad_(False).eval()
        self.names, self.heads, self.partners = names, heads, partners or {}
        self.residual_inside = residual_inside
        self.unnamed = {}  # the depth of each further sublayer, which is no unit

    def register_hook(self, unit, change):
        """`change` may write to the unit's values, which have the tokens as their first axis."""
        name = self.names[unit.site]

        def apply_change(tensor):
            tensor = tensor.clone()
            values = tensor.movedim(tensor.shape.index(self.length), 0)
            if unit.kind in (Kind.NEURON, Kind.HEAD):
                width = 1 if unit.kind is Kind.NEURON else tensor.shape[-1] // self.heads[unit.layer]
                values = values[..., unit.index * width : (unit.index + 1) * width]
            change(values)
            return tensor

        def forward_hook(_, args, result):
            first = result if isinstance(result, torch.Tensor) else result[0]
            inside = self.residual_inside and unit.kind is not Kind.RESID
            rest = -args[1] if inside else halves.pop() if halves else 0
            changed = apply_change(first + rest) - rest
            return changed if first is result else type(result)([changed, *result[1:]])

        module, halves, hooks = self.model.get_submodule(name), [], ExitStack()
        if unit.kind in (Kind.NEURON, Kind.HEAD):
            return module.register_forward_pre_hook(lambda _, args: (apply_change(args[0]), *args[1:]))
        if unit.site in self.partners:
            partner = self.model.get_submodule(self.partners[unit.site])
            hooks.enter_context(partner.register_forward_hook(lambda *seen: halves.append(seen[2])))
        hooks.enter_context(module.register_forward_hook(forward_hook))
        return hooks

    def run_forward(self, changes=(), ids=IDS, **options):
        self.length = len(ids)
        with ExitStack() as hooks:
            for unit, change in changes:
                hooks.enter_context(self.register_hook(unit, change))
            return self.model(input_ids=torch.tensor([ids]), use_cache=False, **options)

    def compute_gap(self, changes=(), ids=IDS):
        logits = self.run_forward(changes, ids).logits[0, -1]
        return logits[SCORED[0]] - logits[SCORED[1]]

    def get_activations(self, unit, changes=(), ids=IDS):
        seen = []
        self.run_forward([*changes, (unit, lambda values: seen.append(values.clone()))], ids)
        return seen[0]

    def compute_lens(self, layer, last, changes):
        """Put this block's output in place of the last block's, and let the model finish."""
        residual = self.get_activations(Unit(layer, Kind.RESID), changes)
        swap = Unit(last, Kind.RESID), make_setter(residual, slice(None))
        return self.run_forward([*changes, swap]).logits[0, -1].log_softmax(-1)[list(SCORED)]

    def compute_attention(self, changes):
        """The last row of each square of weights that a sublayer returns, by layer."""
        seen = {}

        def record_weights(layer, _, __, result):
            for output in result[1:] if isinstance(result, tuple | list) else ():
                if isinstance(output, torch.Tensor) and output.shape[-2:] == (len(IDS), len(IDS)):
                    seen.setdefault(layer, output[..., -1, :].flatten(0, -2))

        with ExitStack() as hooks:
            for layer in self.heads:
                for module in self.model.get_submodule(self.names[layer, Kind.RESID]).modules():
                    hook = module.register_forward_hook(lambda *args, index=layer: record_weights(index, *args))
                    hooks.enter_context(hook)
            self.run_forward(changes, output_attentions=True)
        return seen

    def compute_masked_gap(self, layer, tokens, changes):
        """With a block's mask hiding these tokens from the last. None if it gets no such mask."""
        masks = []

        def mask_argument(value):
            is_square = torch.is_tensor(value) and value.shape[1:] == (1, len(IDS), len(IDS))
            if not (is_square and value.is_floating_point() and value[0, 0, 0, -1] < -1e3):
                return value
            masks.append(value.clone())
            masks[-1][..., -1, tokens] = torch.finfo().min
            return masks[-1]

        def forward_pre_hook(_, args, kwargs):
            return tuple(map(mask_argument, args)), {key: mask_argument(value) for key, value in kwargs.items()}

        block = self.model.get_submodule(self.names[layer, Kind.RESID])
        with block.register_forward_pre_hook(forward_pre_hook, with_kwargs=True):
            gap = self.compute_gap(changes)
        return gap if masks else None

    def compute_path_gap(self, sender, receiver):
        """With the sender zeroed for the receiver alone, both at the last token."""
        sublayers = (Unit(*site) for site in self.names if site[1] in (Kind.ATTN, Kind.MLP))
        between = [unit for unit in sublayers if sender.depth < unit.depth < receiver.depth]
        frozen = [(unit, make_setter(self.get_activations(unit), slice(None))) for unit in between]
        further = [name for name, index in self.unnamed.items() if sender.depth < index < receiver.depth]
        outputs = {}
        with ExitStack() as hooks:
            for module in map(self.model.get_submodule, further):
                hooks.enter_context(module.register_forward_hook(lambda own, _, x: outputs.setdefault(own, x).clone()))
            self.compute_gap([])  # records their outputs, which they then repeat
            received = self.get_activations(receiver, [(sender, make_scaler(0, -1)), *frozen])
        return self.compute_gap([(receiver, make_setter(received, -1))])

    def compute_slope(self, unit, changes):
        """The gap's derivative along the unit's own value at the last token."""
        factor = torch.ones((), requires_grad=True)
        gap = self.compute_gap([*changes, (unit, make_scaler(factor, -1))])
        return torch.autograd.grad(gap, factor, materialize_grads=True)[0]

    def gradient_x_input(self, changes):
        factors = torch.ones(len(IDS), 1, requires_grad=True)
        embedding = self.model.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, __, embedded: embedded * factors):
            return torch.autograd.grad(self.compute_gap(changes), factors)[0][:, 0]


def make_scaler(factor, index):
    def scale_values(values):
        values[index] = values[index].clone() * factor

    return scale_values


def make_setter(new, index):
    return lambda values: values[index].copy_(new[index])
