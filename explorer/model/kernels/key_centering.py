"""Key centering, which keeps float32 attention accurate where all keys share a large component.

In the last layers of pythia-70m that component raises every score to about 150,000, where float32
values are 0.016 apart. The attention weights then depend on the order of summation, and so on the
batch's shape. Subtracting a constant from every key shifts each query's scores equally, so the
softmax is the same, without the cancellation.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from torch import Tensor, nn

from explorer.model.interventions.hook_dispatch import use_context_value

_MAX_UNCENTERED_SCORE = 1024  # float32 values of this size are 0.0001 apart
_OFFSET_ATTRIBUTE = "_explorer_key_offset"

_is_calibrating: ContextVar[bool] = ContextVar("is_calibrating", default=False)


def calibrate_key_offsets() -> AbstractContextManager[None]:
    """Set the offset of each attention module from the forward pass that runs in this context."""
    return use_context_value(_is_calibrating, True)


def get_key_offset(module: nn.Module, query: Tensor, key: Tensor, scaling: float) -> Tensor | None:
    """Return the 1 × heads × 1 × features offset of `module`, or None if its scores are small."""
    if _is_calibrating.get():
        mean_key = key.mean((0, 2), keepdim=True)
        shared_scores = query.reshape(len(query), key.shape[1], -1, key.shape[3]) @ mean_key.mT
        if shared_scores.abs().max() * scaling > _MAX_UNCENTERED_SCORE:
            setattr(module, _OFFSET_ATTRIBUTE, mean_key)
    return vars(module).get(_OFFSET_ATTRIBUTE)
