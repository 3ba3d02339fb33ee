"""The logit lens: what each layer's residual would predict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core.runs import TokenPair
from explorer.model.execution.activation_cache import ActivationCache
from explorer.model.execution.output import OutputHead, compute_option_scores, require_finite

_TOP_TOKEN_COUNT = 5


class LensRows(NamedTuple):
    """A row for the embeddings, and one for each layer."""

    logprobs: np.ndarray  # of the two options
    top: np.ndarray
    top_logprobs: np.ndarray


def get_cached_lens(output: OutputHead, activations: ActivationCache, pair: TokenPair) -> LensRows:
    """Return the logit lens, reusing the cached rows below the first changed layer."""
    rows = activations.lens_rows.get(pair, [])
    if missing := activations.residuals[len(rows) :]:
        new_rows = compute_lens(output, [residual[0] for residual in missing], pair)
        rows = activations.lens_rows[pair] = [*rows, *zip(*new_rows, strict=True)]
    return LensRows(*map(np.array, zip(*rows, strict=True)))


def compute_lens(output: OutputHead, residuals: Sequence[Tensor], pair: TokenPair) -> LensRows:
    device = residuals[-1].device
    logits = output.compute_logits(torch.cat([residual.detach().to(device) for residual in residuals]))
    top, tokens = logits.topk(_TOP_TOKEN_COUNT)
    scores = torch.cat([compute_option_scores(logits, pair), top], dim=1) - top[:, :1]
    # Leaving the top token out of the sum keeps a probability of 0.9999997 apart from 1.
    others = logits.sub_(top[:, :1]).exp_().scatter_(1, tokens[:, :1], 0).sum(1, keepdim=True)
    logprobs = require_finite(scores.cpu().double() - others.cpu().double().log1p()).numpy()
    return LensRows(logprobs[:, :2], tokens.cpu().numpy(), logprobs[:, 2:])
