"""LoRA adapters, which peft loads and merges into the base model.

An adapter's updates are often smaller than one ULP of a 16-bit weight, so every weight that it
modifies is upcast to float32 first. Other weights keep their dtype.
"""

import copy
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers.modeling_utils import load_state_dict

from explorer.errors import UserError
from explorer.model.loading.hub import ADAPTER_WEIGHTS, ModelSource

_EMBEDDING_SUFFIXES = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
# These subtract a term from the base weights that depends on a random seed or on training data.
# The adapter's files do not record it, so the model that was trained cannot be rebuilt.
_IRREPRODUCIBLE_INITIALISATIONS = ("pissa_niter", "corda", "astra", "lora_ga")


class Adapter:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._stored = load_state_dict(source.find_weights(ADAPTER_WEIGHTS)[0], "meta")
        self._config = LoraConfig.from_pretrained(str(source.directory))
        for setting in ("alora_invocation_tokens", "arrow_config", "layer_replication"):
            if getattr(self._config, setting, None):
                raise UserError(
                    f"{source.spec.name} is an adapter with {setting}, which cannot be merged "
                    "into its base. Choose another model."
                )
        initialisation = str(self._config.init_lora_weights)
        if initialisation.startswith(_IRREPRODUCIBLE_INITIALISATIONS):
            raise UserError(
                f"{source.spec.name} was trained with init_lora_weights={initialisation}, which "
                "changed its base's weights in a way that its files do not record. Give --model "
                "the merged model, or save the adapter with peft's "
                "path_initial_model_for_weight_conversion."
            )

    @property
    def was_trained_in_wrapper(self) -> bool:
        """Whether the adapter's weight names are those of a multimodal wrapper model."""
        return any(".language_model." in name for name in self._stored)

    def list_modified_parameters(self, skeleton: Any) -> list[str]:
        """Return the names of the parameters of `skeleton` that the adapter modifies."""
        model_copy = copy.deepcopy(skeleton)
        names = {parameter: name for name, parameter in model_copy.named_parameters()}
        config = copy.deepcopy(self._config)
        config.init_lora_weights = False
        with torch.device("meta"):
            get_peft_model(model_copy, config, low_cpu_mem_usage=True)
        wrappers = BaseTunerLayer | AuxiliaryTrainingWrapper
        changed: list[Any] = [submodule for submodule in model_copy.modules() if isinstance(submodule, wrappers)]
        if self._get_vocab_size(skeleton):
            changed += _get_embeddings(model_copy)
        modified = {weight for module in changed for weight in module.parameters()}
        return [name for weight, name in names.items() if weight in modified or weight.ndim == 1]

    def merge_into(self, model: Any, parameter_names: list[str]) -> None:
        for parameter in map(model.get_parameter, parameter_names):
            parameter.data = parameter.data.float()
        if vocab_size := self._get_vocab_size(model):
            _resize_embeddings(model, vocab_size)
        adapted = PeftModel(model, self._config)
        if not self._load_weights(adapted):
            raise UserError(
                f"The adapter {self._source.spec.name} does not match its base's weights. "
                "Check that adapter_config.json names the base that it was trained on."
            )
        _untie_embeddings(model)
        adapted.merge_and_unload()
        if vocab_size and any(table.weight.isnan().any() for table in _get_embeddings(model)):
            raise UserError(
                f"{self._source.spec.name} adds tokens, and lacks some of their embeddings, which "
                "would be random. Save it again with save_embedding_layers=True."
            )

    def _load_weights(self, adapted: PeftModel) -> bool:
        """Load the adapter's weights and return whether all keys and shapes matched.

        peft itself only warns about a mismatch.
        """
        try:
            # With no device named, peft would open the first GPU.
            report = adapted.load_adapter(str(self._source.directory), "default", torch_device="cpu")
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            return False
        # Saved embeddings are stored twice, once under a name that nothing reads.
        unused = [name for name in report.unexpected_keys if ".modules_to_save." not in name]
        return not report.missing_keys and not unused

    def _get_vocab_size(self, model: Any) -> int | None:
        """Return the adapter's vocabulary size, or None if it stores no embeddings."""
        tables = _get_embeddings(model)
        leaves = [name.split(".")[-1] for name, module in model.named_modules() if module in tables]
        suffixes = tuple(f".{leaf}.{suffix}" for leaf in leaves for suffix in _EMBEDDING_SUFFIXES)
        sizes = (len(tensor) for name, tensor in self._stored.items() if name.endswith(suffixes))
        return next(sizes, None)


def _get_embeddings(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]


def _resize_embeddings(model: Any, vocab_size: int) -> None:
    old_size = len(model.get_input_embeddings().weight)
    if vocab_size != old_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for table in _get_embeddings(model):
            table.weight.data[old_size:] = torch.nan  # so that a row that stays unset is noticed


def _untie_embeddings(model: Any) -> None:
    """Copy each adapted embedding weight, so that a merge leaves the tied one unchanged."""
    for module in (submodule for table in _get_embeddings(model) for submodule in table.modules()):
        if isinstance(module, BaseTunerLayer):
            layer: Any = module.get_base_layer()
            layer.weight = nn.Parameter(layer.weight.data.clone(), requires_grad=False)
