"""The reference: whole forward passes with ordinary hooks. Of the product it uses only records."""

import re
from contextlib import ExitStack

import torch
from transformers import AutoModelForCausalLM

from explorer.core.runs import Patch, Run, SetValues
from explorer.core.targets import AttentionEdge, Node, Path, TokenSpan
from explorer.core.units import Kind, Unit

_MIXER = r"\.(self_attn|attn|attention|linear_attn|conv)"
_MLP = r"\.(mlp|feed_forward)"
_PLACES = {
    "N": _MLP + r"\.(down_proj|c_proj|dense_4h_to_h|w2)",
    "H": _MIXER + r"\.(o_proj|c_proj|dense|out_proj)",
    "MLP": _MLP,
    "ATTN": _MIXER,
    "RESID": "",
}


class ReferenceModel:
    """Every patch takes its values from `contrasts`, which are token ids."""

    def __init__(self, name, attention="eager", contrasts=()):
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation=attention
        ).requires_grad_(False)
        self.config = self.model.config.get_text_config()
        self.contrasts = contrasts
        self._modules = dict(self.model.named_modules())

    def get_module(self, layer, kind):
        """None if the layer has no such units."""
        pattern = re.compile(rf".*\.(layers|h)\.{layer}{_PLACES[kind]}")
        if kind == "H" and "Attention" not in type(self.get_module(layer, "ATTN")).__name__:
            return None
        return next((m for name, m in self._modules.items() if pattern.fullmatch(name)), None)

    def register_hook(self, unit, change, whole=False):
        """`change` gets the unit's values, tokens × width, and may write to them."""
        unit = Unit.from_string(str(unit))

        def apply_change(tensor):
            size = tensor.shape[-1]
            width = {"N": 1, "H": size // self.config.num_attention_heads}.get(unit.kind, size)
            tensor, start = tensor.clone(), unit.index * width
            change(tensor[0] if whole else tensor[0, :, start : start + width])
            return tensor

        module = self.get_module(*unit.site)
        if unit.kind in "NH":
            return module.register_forward_pre_hook(lambda _, args: (apply_change(args[0]),))
        return module.register_forward_hook(
            lambda _, __, out: (apply_change(out[0]), *out[1:]) if isinstance(out, tuple) else apply_change(out)
        )

    def run_forward(self, ids, output_count=1):
        """Only the last `output_count` tokens' logits are computed."""
        unembedding = self.model.get_output_embeddings()
        with unembedding.register_forward_pre_hook(lambda _, args: (args[0][:, -output_count:],)):
            return self.model(torch.tensor([ids]), use_cache=False)

    def get_activations(self, unit, ids):
        seen = []
        with self.register_hook(unit, lambda values: seen.append(values.clone())):
            self.run_forward(ids)
        return seen[0]

    def get_aligned_activations(self, unit, ids):
        """The contrasts' mean value for each of these tokens."""
        pairs = ((self.get_activations(unit, theirs), align_tokens(ids, theirs)) for theirs in self.contrasts)
        rows = [torch.stack([values[position].mean(0) for position in pairing]) for values, pairing in pairs]
        return torch.stack(rows).mean(0)

    def compute_logits(self, run, ids=None, hooks=()):
        """After `ids`, or else the run's own. `hooks` are units and changes, applied last."""
        return ReferenceRun(self, run, ids).compute_logits(hooks)

    def compute_logprobs(self, run, ids=None):
        return self.compute_logits(run, ids).double().log_softmax(-1)

    def compute_gap(self, run, scored):
        return float(compute_logit_gap(ReferenceRun.from_metric(self, run, scored).compute_logits(), scored))

    def compute_lens(self, run, scored, layer):
        """Put this block's output in place of the last block's, and let the model finish."""
        last, seen = self.config.num_hidden_layers - 1, []
        hooks = [
            (f"L{layer}.RESID", lambda values: seen.append(values.clone())),
            (f"L{last}.RESID", lambda values: values.copy_(seen[0])),
        ]
        return self.compute_logits(run, hooks=hooks).log_softmax(-1)[list(scored)].tolist()

    def compute_attention(self, run, layer):
        trial, seen = ReferenceRun(self, run), []
        with self.get_module(layer, "ATTN").register_forward_hook(lambda *call: seen.append(call[2])):
            trial.compute_logits()
        return trial.scatter_values(seen[-1][1][0, :, -1])

    def compute_slope(self, run, scored, intervention):
        """The gap's derivative on the way from the run to the run with this added."""
        share = torch.zeros((), requires_grad=True)
        logits = ReferenceRun.from_metric(self, run, scored, (intervention, share)).compute_logits()
        gap = compute_logit_gap(logits, scored) + 0 * share
        return float(torch.autograd.grad(gap, share)[0])

    def gradient_x_input(self, run, scored):
        trial, embedding = (ReferenceRun.from_metric(self, run, scored), self.model.get_input_embeddings())
        factors = torch.ones(len(trial.ids), 1, requires_grad=True)
        with embedding.register_forward_hook(lambda _, __, out: out * factors):
            gap = compute_logit_gap(trial.compute_logits(), scored)
        return trial.scatter_values(torch.autograd.grad(gap, factors)[0][:, 0])


class ReferenceRun:
    """A run on one sequence. `partly` is one more intervention, with the share of it to apply."""

    output_count = 1

    @classmethod
    def from_metric(cls, plain, run, metric, partly=None):
        """For a span, `logits` gives one row for each of its tokens."""
        forced_ids = _find_span(metric)[:-1]
        trial = cls(plain, run, run.ids + forced_ids, partly)
        trial.output_count = 1 + len(forced_ids)
        return trial

    def __init__(self, plain, run, ids=None, partly=None):
        self.plain, self.run, self.partly = plain, run, partly
        ids = run.ids if ids is None else ids
        self.shared = _count_common_prefix(run.ids, ids)
        self.kept = get_kept_positions(run, self.shared) + list(range(self.shared, len(ids)))
        self.ids = [ids[position] for position in self.kept]
        order = {"all": 0, "decision": 2}
        own = sorted(run.interventions, key=lambda i: order.get(getattr(i.target, "scope", None), 1))
        self.shares = [(intervention, 1) for intervention in own] + [partly] * bool(partly)
        self.changes = [(item, self._make_change(item, share)) for item, share in self.shares]

    def resolve_positions(self, position):
        if position == "all":
            return list(range(len(self.kept)))
        shared = [new_position for new_position, was in enumerate(self.kept) if was < self.shared]
        if position == "decision":
            return shared[-1:] if self.shared == len(self.run.ids) else []
        return [new_position for new_position in shared if self.kept[new_position] in position.positions]

    def scatter_values(self, values):
        result = torch.zeros(*values.shape[:-1], len(self.run.ids) + self.output_count - 1)
        result[..., self.kept] = values
        return result[..., : len(self.run.ids)].numpy()

    def compute_logits(self, hooks=()):
        received = []
        for unit, tokens, sending in self._list_receivers():
            received.append((unit, _make_setter(tokens, self._compute_receiver_values(unit, sending, received))))
        return self._run_pass(received, hooks)

    def _make_change(self, intervention, share):
        """A function of a unit's natural values and those that it has so far."""
        node, change = (getattr(intervention.target, "sender", intervention.target), intervention.change)
        if not isinstance(node, Node):
            return None
        tokens, target = self.resolve_positions(node.scope), None
        if isinstance(change, Patch):
            tokens = [new_position for new_position in tokens if self.kept[new_position] < self.shared]
            sources = [-1 if node.scope == "decision" else self.kept[new_position] for new_position in tokens]
            target = self.plain.get_aligned_activations(node.unit, self.run.ids)[sources]
        elif isinstance(change, SetValues):
            target = torch.frombuffer(bytearray(change.values), dtype=torch.float32)

        def apply_change(natural, values):
            new = natural[tokens] * change.factor if target is None else target
            values[tokens] = values[tokens] * (1 - share) + new * share

        return node.unit, apply_change

    def _run_pass(self, first=(), last=(), sending=()):
        nodes = [change for item, change in self.changes if isinstance(item.target, Node)]
        by_unit = {}
        for unit, apply in (*nodes, *sending):
            by_unit.setdefault(unit, []).append(apply)

        def edit_values(values, changes):
            natural = values.clone()
            for apply in changes:
                apply(natural, values)

        with ExitStack() as stack:
            edits = [(unit, lambda v, own=own: edit_values(v, own)) for unit, own in by_unit.items()]
            for hook in (*first, *edits, *last):
                stack.enter_context(self.plain.register_hook(*hook))
            for item, _ in self.shares:
                if isinstance(item.target, AttentionEdge):
                    self._block_attention(item.target, stack)
            return self.plain.run_forward(self.ids, self.output_count).logits[0].squeeze(0)

    def _block_attention(self, reading, stack):
        heads, unit = self.plain.config.num_attention_heads, reading.heads
        extra = torch.zeros(1, heads, len(self.ids), len(self.ids))
        for query in self.resolve_positions("decision"):
            chosen = unit.index if unit and unit.kind is Kind.HEAD else slice(None)
            extra[0, chosen, query, self.resolve_positions(reading.tokens)] = -torch.inf

        def mask_attention(_, args, kwargs):
            return args, kwargs | {"attention_mask": kwargs["attention_mask"] + extra}

        for layer in [unit.layer] if unit else range(self.plain.config.num_hidden_layers):
            if self.plain.get_module(layer, "H"):
                mixer = self.plain.get_module(layer, "ATTN")
                stack.enter_context(mixer.register_forward_pre_hook(mask_attention, with_kwargs=True))

    def _list_receivers(self):
        """Lowest first: a unit, its tokens that have the same senders, and these."""
        out = Node(Unit(self.plain.config.num_hidden_layers - 1, Kind.RESID))
        sending, together = {}, {}
        for item, change in self.changes:
            if isinstance(item.target, Path):
                receiver = item.target.receiver or out
                for token in self.resolve_positions(receiver.scope):
                    sending.setdefault((receiver.unit, token), []).append(change)
        for (unit, token), changes in sending.items():
            together.setdefault((unit, tuple(changes)), []).append(token)
        matches = [(unit, tokens, changes) for (unit, changes), tokens in together.items()]
        return sorted(matches, key=lambda item: (item[0].depth, item[0].kind not in "NH"))

    def _compute_receiver_values(self, receiver, sending, lower):
        """Two passes: one records the sublayers below the receiver, and one holds them."""
        units = []
        for layer in range(receiver.layer + 1):
            for inner, outer in ((Kind.HEAD, Kind.ATTN), (Kind.NEURON, Kind.MLP)):
                units.append(Unit(layer, inner if self.plain.get_module(layer, inner) else outer))
        frozen, seen = {}, []
        units = [unit for unit in units if unit.depth < receiver.depth]
        record = [(u, lambda v, u=u: frozen.update({u: v.clone()}), True) for u in units]
        # Gemma 4's blocks end with a third sublayer.
        below = receiver.layer + (receiver.kind is Kind.RESID)
        blocks = (self.plain.get_module(position, "RESID") for position in range(below))
        thirds = [block.per_layer_projection for block in blocks if hasattr(block, "per_layer_projection")]
        with _register_forward_hooks(thirds, lambda module, _, output: frozen.update({module: output})):
            self._run_pass([*lower, *record])
        hold = [(u, lambda v, u=u: v.copy_(frozen[u]), True) for u in units]
        watch = (receiver, lambda values: seen.append(values.clone()))
        with _register_forward_hooks(thirds, lambda module, *_: frozen[module]):
            self._run_pass([*hold, watch, *lower], sending=sending)
        return seen[0]


def get_kept_positions(run: Run, shared):
    removed = [intervention.target for intervention in run.interventions if isinstance(intervention.target, TokenSpan)]
    return [
        position
        for position in range(shared)
        if not any(position in intervention.positions for intervention in removed)
    ]


def align_tokens(ours, theirs):
    """For each of our tokens, a list of theirs."""
    if len(ours) == len(theirs):
        return [[position] for position in range(len(ours))]
    mine, other = list(range(len(ours))), list(range(len(theirs)))
    pairs = {mine.pop(): [other.pop()]}
    for end in (0, -1):
        while mine and other and ours[mine[end]] == theirs[other[end]]:
            pairs[mine.pop(end)] = [other.pop(end)]
    pairs |= dict.fromkeys(mine, other or pairs[mine[-1] + 1])
    return [pairs[position] for position in range(len(ours))]


def compute_logit_gap(logits, scored):
    logprobs = logits.double().log_softmax(-1)
    if span := _find_span(scored):
        logprob = torch.atleast_2d(logprobs)[range(len(span)), list(span)].sum()
        return (logprob - torch.log1p(-logprob.exp())) * (-1 if scored[0] is None else 1)
    first, second = (
        torch.log1p(-logprobs[other].exp()) if token is None else logprobs[token]
        for token, other in (scored, scored[::-1])
    )
    return first - second


def _find_span(metric):
    return next((option for option in metric if isinstance(option, tuple)), ())


def _count_common_prefix(ours, theirs):
    same = [a == b for a, b in zip(ours, theirs, strict=False)]
    return [*same, False].index(False)


def _register_forward_hooks(modules, hook):
    stack = ExitStack()
    for module in modules:
        stack.enter_context(module.register_forward_hook(hook))
    return stack


def _make_setter(tokens, values):
    def set_values(own):
        own[tokens] = values[tokens]

    return set_values
