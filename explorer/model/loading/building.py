"""Model construction with transformers: first without weights, to validate, then with."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, GgufConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from explorer.core.events import Emit, Progress
from explorer.errors import UserError
from explorer.model.loading import dtypes, hub
from explorer.model.loading.components import ModelComponents
from explorer.model.loading.placement import DeviceSelector, ModelSize, Placement

_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class BuiltModel:
    model: Any
    device: str
    precision: str


class ModelBuilder:
    def __init__(self, components: ModelComponents) -> None:
        self._base, self._name = components.base, components.base.spec.name
        self.config = AutoConfig.from_pretrained(components.base.directory, **components.base.arguments)
        _require_causal_model(self._name, self.config)
        _reset_runtime_options(self.config)
        self._quantisation = "gguf" if components.base.gguf else dtypes.enable_dequantization(self._name, self.config)
        self._adapter = None
        if components.adapter:
            from explorer.model.loading.adapter import Adapter  # peft is slow to import

            self._adapter = Adapter(components.adapter)
        self._loader = self._choose_loader()
        with init_empty_weights(include_buffers=False):
            self.skeleton = self._loader.from_config(
                copy.deepcopy(self.config),
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=components.base.spec.trust_remote_code,
            )
        self.skeleton.tie_weights()
        self._adapted = self._adapter.list_modified_parameters(self.skeleton) if self._adapter else []
        self.size = ModelSize(
            sum(parameter.numel() for parameter in self.skeleton.parameters()),
            sum(self.skeleton.get_parameter(name).numel() for name in self._adapted),
        )

    def build_model(self, device_selector: DeviceSelector, emit: Emit) -> BuiltModel:
        files = self._base.fetch_weights(hub.MODEL_WEIGHTS, emit)
        if not files:
            raise UserError(
                f"{self._name} has no safetensors or PyTorch weights, or lacks one of their "
                "shards. Choose a complete model."
            )
        half_dtype = dtypes.detect_half_dtype(files, self._quantisation)
        placement = device_selector.acquire_devices(half_dtype)
        emit(Progress("loading weights"))
        model = self._load_base(placement)
        if placement.dtype != torch.float32:
            dtypes.restore_float32(model, self.skeleton, files if half_dtype else [])
        if self._adapter:
            emit(Progress("applying the adapter"))
            self._adapter.merge_into(model, self._adapted)
        precision = dtypes.describe_precision(placement.dtype, half_dtype, self._quantisation)
        return BuiltModel(model, ",".join(map(str, placement.free_memory)), precision)

    def _choose_loader(self) -> Any:
        """Return the auto class to load with. A wrapper's vision encoder is never run."""
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if is_causal and not (self._adapter and self._adapter.was_trained_in_wrapper):
            return AutoModelForCausalLM
        is_wrapper = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return transformers.AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM

    def _load_base(self, placement: Placement) -> Any:
        with _hide_adapter_config(self._base) as directory:
            model, report = self._loader.from_pretrained(
                directory,
                config=self.config,
                attn_implementation="eager",
                quantization_config=GgufConfig(dequantize=True) if self._base.gguf else None,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # reported below, by name
                use_kernels=False,  # which would be downloaded unasked, and round
                **placement.get_loading_arguments(),
                **self._base.arguments,
            )
        if missing := {*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])}:
            raise UserError(
                f"{self._name} lacks weights that its configuration names, such as "
                f"{min(missing)}, which would be random. Choose a complete causal language model."
            )
        devices = set(getattr(model, "hf_device_map", {}).values())
        if len(placement.free_memory) > 1 and devices & {"cpu", "disk"}:
            raise UserError(f"{self._name} does not fit on the GPUs. Try --weights 16.")
        return model.dequantize(placement.dtype) if self._quantisation == "bitsandbytes" else model


def _reset_runtime_options(config: Any) -> None:
    """Reset the options that training or export leaves in a config, and that change no logit."""
    vars(config).pop("gradient_checkpointing", None)
    config.return_dict = True
    config.output_attentions = config.output_hidden_states = False
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            _reset_runtime_options(value)


def _require_causal_model(name: str, config: Any) -> None:
    classes = config.architectures or []
    suffixes = (*_CAUSAL_CLASSES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    causal = not classes or any(class_name.endswith(suffixes) for class_name in classes)
    if not causal or config.is_encoder_decoder:
        raise UserError(
            f"{name} is not a causal language model (it is {', '.join(classes) or 'seq2seq'}). "
            "Choose one that predicts the next token, such as openai-community/gpt2."
        )


@contextmanager
def _hide_adapter_config(source: hub.ModelSource) -> Iterator[Path]:
    """Yield a directory with the files of `source`, except any adapter config.

    transformers would otherwise apply an adapter stored next to the weights, in the weights' dtype.
    """
    if not source.has_file(hub.ADAPTER_CONFIG):
        yield source.directory
        return
    with TemporaryDirectory() as links:
        for path in source.directory.iterdir():
            if path.name != hub.ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.absolute())
        yield Path(links)
