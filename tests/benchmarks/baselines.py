"""What a careful researcher would write by hand with transformers."""

import copy

import torch

from tests.support.reference_model import ReferenceModel


class Baselines:
    def __init__(self, name, decision):
        self.plain = ReferenceModel(name, attention="sdpa")
        self.model, self.decision = self.plain.model, decision
        self.tokens = torch.tensor([decision.ids])
        self.cache = self.model(self.tokens[:, :-1]).cache

    def forward(self):
        return self.model(self.tokens, use_cache=False, logits_to_keep=1).logits

    def forward_and_backward(self, ids=None):
        """The weights are frozen, so only activations get gradients."""
        embedded = self.model.get_input_embeddings()(torch.tensor([ids or self.decision.ids]))
        logits = self.model(inputs_embeds=embedded.requires_grad_(), use_cache=False, logits_to_keep=1).logits
        self._compute_gaps(logits).sum().backward()

    def ablate_with_cache(self, layer, neurons):
        """Hooks and a key-value cache, with a row for each neuron."""

        def zero_neurons(_, arguments):
            arguments[0][range(len(neurons)), -1, neurons] = 0

        cache = copy.copy(self.cache)
        cache.layers = list(map(copy.copy, cache.layers))
        if len(neurons) > 1:
            cache.batch_repeat_interleave(len(neurons))
        with self.plain.get_module(layer, "N").register_forward_pre_hook(zero_neurons):
            last = self.tokens[:, -1:].expand(len(neurons), -1)
            return self._compute_gaps(self.model(last, cache=cache).logits)

    def generate(self, ids, limit):
        tokens = torch.tensor([ids])
        written = self.model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit, do_sample=False
        )
        return written[0, len(ids) :].tolist()

    def _compute_gaps(self, logits):
        first, second = self.decision.scored
        return logits[:, -1, first] - logits[:, -1, second]
