"""Selection of devices and weight dtype from the available memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from explorer.core.model import ModelSpec
from explorer.errors import UserError
from explorer.model import memory
from explorer.model.kernels import streaming
from explorer.model.loading import gpus
from explorer.model.memory_limits import get_tightest_limit

_GB = 1e9
_HEADROOM = 1.15  # for caches and activations


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    float32_parameters: int = 0  # those that stay float32 at any dtype

    def estimate_bytes(self, dtype: torch.dtype) -> float:
        return ((self.parameters - self.float32_parameters) * dtype.itemsize + self.float32_parameters * 4) * _HEADROOM


@dataclass(frozen=True)
class Placement:
    free_memory: dict[torch.device, int]  # the chosen devices, and the bytes free on each
    dtype: torch.dtype
    size: ModelSize

    def get_loading_arguments(self) -> dict[str, Any]:
        if len(self.free_memory) == 1:
            return {"dtype": self.dtype, "device_map": next(iter(self.free_memory))}
        fraction = self.size.parameters * self.dtype.itemsize / self.size.estimate_bytes(self.dtype)
        limits = {device.index: int(free_bytes * fraction) for device, free_bytes in self.free_memory.items()}
        return {"dtype": self.dtype, "device_map": "auto", "max_memory": limits}


class DeviceSelector:
    def __init__(self, spec: ModelSpec, size: ModelSize) -> None:
        self._spec, self._size = spec, size
        self._free_memory: dict[torch.device, int] = {}
        self._unusable: dict[torch.device, str] = {}
        self._opened: set[torch.device] = set()
        for device in _list_devices(spec.device):
            self._update_free_memory(device, gpus.estimate_free_bytes)

    def plan_placement(self, half_dtype: torch.dtype | None) -> Placement:
        """Return a placement, preferring GPUs, then fewer devices, then the faster dtype.

        Weights are rounded only if the user requests it. `half_dtype` is the 16-bit dtype of the
        model's files, or None.
        """
        dtypes = {
            "32": [torch.float32],
            "16": [half_dtype or torch.bfloat16],
            "auto": [torch.float32, half_dtype] if half_dtype else [torch.float32],
        }[self._spec.weights]
        for free_memory in self._iter_device_groups():
            can_stream = half_dtype and torch.device("cpu") in free_memory and streaming.is_supported()
            can_split = half_dtype == torch.bfloat16 and any(device.type == "cuda" for device in free_memory)
            for dtype in dtypes[::-1] if can_stream or can_split else dtypes:
                if self._size.estimate_bytes(dtype) <= sum(free_memory.values()):
                    return Placement(free_memory, dtype, self._size)
        raise UserError(self._describe_failure())

    def acquire_devices(self, half_dtype: torch.dtype | None) -> Placement:
        """Initialize the planned devices, and replan with each one's measured free memory."""
        while True:
            placement = self.plan_placement(half_dtype)
            device = next((planned for planned in placement.free_memory if planned not in self._opened), None)
            if device is None:
                return placement
            self._opened.add(device)
            self._update_free_memory(device, gpus.measure_free_bytes)

    def _update_free_memory(self, device: torch.device, query_gpu: Callable[[torch.device], int]) -> None:
        try:
            free_bytes = query_gpu(device) if device.type == "cuda" else memory.get_free_bytes(device)
            self._free_memory[device] = max(0, free_bytes)
        except gpus.UnusableGpuError as error:
            self._free_memory.pop(device, None)
            self._unusable[device] = str(error)

    def _iter_device_groups(self) -> Iterator[dict[torch.device, int]]:
        by_free_memory = sorted(self._free_memory.items(), key=lambda entry: -entry[1])
        for kind in ("cuda", "mps", "cpu"):
            devices = [entry for entry in by_free_memory if entry[0].type == kind]
            opened = [entry for entry in devices if entry[0] in self._opened]
            for count in range(1, len(devices) + 1):
                yield dict(opened[:count])  # prefer devices that already have a context
                yield dict(devices[:count])

    def _describe_failure(self) -> str:
        states = [f"{item} cannot be used ({reason})" for item, reason in self._unusable.items()]
        if not self._free_memory:
            return f"{'; '.join(states)}. Choose another --device, such as cpu."
        states += [f"{item} has {free / _GB:.1f} GB free" for item, free in self._free_memory.items()]
        if torch.device("cpu") in self._free_memory and (limit := get_tightest_limit()):
            states[-1] += f" under {limit.description}"  # the CPU is the last candidate
        full_gb, half_gb = (self._size.estimate_bytes(item) / _GB for item in (torch.float32, torch.bfloat16))
        return (
            f"{self._spec.name} does not fit: it needs {full_gb:.1f} GB in float32 or "
            f"{half_gb:.1f} GB "
            f"with --weights 16, and {', '.join(states)}. "
            "Choose a smaller model or another --device."
        )


def _list_devices(name: str) -> list[torch.device]:
    nvidia = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    apple = [torch.device("mps")] if torch.backends.mps.is_available() else []
    present = [*nvidia, *apple, torch.device("cpu")]
    chosen = [device for device in present if name.lower() in ("auto", device.type, str(device))]
    if not chosen:
        names = ", ".join(map(str, present))
        raise UserError(f"There is no device '{name}' here. Give --device one of: auto, {names}.")
    return chosen
