"""Detection of the weight files' dtype or quantization, and lossless loading."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from explorer.core.model import ROUNDED_SUFFIX
from explorer.errors import UserError

# The quantisations that transformers can undo, and the package that it needs for each.
_DEQUANTIZATION_PACKAGES = {
    "mxfp4": "transformers",
    "fp8": "transformers",
    "compressed-tensors": "compressed_tensors",
    "bitsandbytes": "bitsandbytes",
}
_FITS_16_BITS = (None, "mxfp4")  # whose scales are powers of two
# Many 16-bit models keep this fraction or less, such as norms and routers, in float32.
_MAX_FLOAT32_FRACTION = 0.02


def enable_dequantization(name: str, config: Any) -> str | None:
    """Set `config` to dequantize on loading. Return the quantization method, or None."""
    owners = (config, config.get_text_config())
    settings = next(filter(None, (getattr(c, "quantization_config", None) for c in owners)), None)
    if settings is None:
        return None
    method = str(settings.get("quant_method", "bitsandbytes"))  # older files omit it
    if method not in _DEQUANTIZATION_PACKAGES:
        raise UserError(
            f"{name} is quantised with {method}, which transformers cannot widen, and whose "
            "arithmetic would round small effects away. Choose its 16-bit or 32-bit release."
        )
    if find_spec(_DEQUANTIZATION_PACKAGES[method]) is None:
        raise UserError(
            f"{name} is quantised with {method}. To have it widened, run `pip install {method}`, "
            "or choose its 16-bit or 32-bit release."
        )
    if method != "bitsandbytes":  # which is dequantized after loading
        settings["dequantize"] = True
        settings.pop("run_compressed", None)
    return method


def detect_half_dtype(files: Sequence[Path], quantisation: str | None) -> torch.dtype | None:
    """Return the 16-bit dtype of the weights, or None. A config's `dtype` can be wrong."""
    if quantisation not in _FITS_16_BITS:
        return None
    counts: Counter[torch.dtype] = Counter()
    for path in files:
        for tensor in load_state_dict(path, "meta").values():
            if tensor.is_floating_point():
                counts[tensor.dtype] += tensor.numel()
    is_mostly_half = counts[torch.float32] <= _MAX_FLOAT32_FRACTION * counts.total()
    dtypes = counts.keys() - {torch.float32}
    return dtypes.pop() if is_mostly_half and dtypes in ({torch.bfloat16}, {torch.float16}) else None


def describe_precision(dtype: torch.dtype, half_dtype: torch.dtype | None, quantisation: str | None) -> str:
    words = [
        str(dtype).removeprefix("torch."),
        quantisation and f"from {quantisation}",
        dtype not in (torch.float32, half_dtype) and ROUNDED_SUFFIX,
    ]
    return " ".join(word for word in words if word)


def restore_float32(model: Any, skeleton: Any, files: Sequence[Path]) -> None:
    """Restore the constants and stored float32 weights that loading rounded to 16 bits."""
    exact, stored = dict(skeleton.named_buffers()), model.state_dict(keep_vars=True)
    for path in files:
        listed = load_state_dict(path, "meta")
        if float32_names := [name for name, tensor in listed.items() if tensor.dtype == torch.float32]:
            tensors = load_state_dict(path)
            for name in float32_names:
                _restore_weight(name, tensors[name], stored)
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and buffer.dtype != torch.float32:
            source = buffer if name in stored else exact[name]  # such as Gemma's embedding scale
            buffer.data = source.to(buffer.device, torch.float32)


def _restore_weight(name: str, exact: Tensor, loaded: dict[str, Tensor]) -> None:
    """Replace the rounded copy of `exact` in `loaded` with the exact values.

    transformers renames weights as it loads them, so the copy is identified by its rounded values.
    """
    indices = re.findall(r"\.\d+\.", name)
    matches = [
        other
        for other, tensor in loaded.items()
        if tensor.shape == exact.shape
        and re.findall(r"\.\d+\.", other) == indices
        and torch.equal(tensor.cpu(), exact.to(tensor.dtype))
    ]
    if matches:
        nearest = max(matches, key=lambda other: SequenceMatcher(None, name, other).ratio())
        loaded[nearest].data = exact.to(loaded[nearest].device, copy=True)
