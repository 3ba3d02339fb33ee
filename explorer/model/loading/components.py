"""The sources of a model's base, adapter and tokenizer, which may all differ."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from explorer.core.events import Emit
from explorer.core.model import ModelSpec
from explorer.errors import UserError
from explorer.model.loading import fingerprint, hub
from explorer.model.loading.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_CONFIG, MODEL_WEIGHTS, ModelSource

_BASE_MODEL_KEY = "base_model_name_or_path"
# A commit, and a fingerprint of other parts.
_PINNED_REVISION = re.compile(r"([0-9a-f]{40})\+[0-9a-f]+")

# Besides weights, the files that affect results. A trainer's logs and optimiser do not.
_MODEL_FILES = (MODEL_CONFIG, hub.GENERATION_CONFIG, "*.py")
_TOKENIZER_FILES = (*hub.VOCABULARY_FILES, *hub.TEMPLATE_FILES, *hub.TOKENIZER_SETTINGS, "merges.txt")


@dataclass(frozen=True)
class ModelComponents:
    requested: ModelSource  # what the user asked for: the base, or else the adapter
    base: ModelSource
    adapter: ModelSource | None
    tokenizer: ModelSource
    template: ModelSource  # an adapter may bring a template and no vocabulary

    def compute_revision(self, emit: Emit) -> str:
        """Return the hub commit, with a hash of any content outside it, independent of paths."""

        def identify_contents(source: ModelSource, patterns: tuple[str, ...], weights: list[Path]) -> Any:
            if source.commit:
                return source.commit
            return fingerprint.hash_files([*source.find_files(*patterns), *weights], emit)

        template_files: tuple[str, ...] = hub.TEMPLATE_FILES
        if not self.template.has_file(*template_files) and self.template != self.tokenizer:
            template_files = (hub.TOKENIZER_CONFIG,)
        identifiers = [
            identify_contents(self.base, _MODEL_FILES, self.base.find_weights(MODEL_WEIGHTS)),
            identify_contents(self.tokenizer, _TOKENIZER_FILES, self.tokenizer.find_weights(())),
            identify_contents(self.template, template_files, []),
        ]
        if chat_template := self.requested.spec.chat_template:
            identifiers.append(chat_template)
        if self.adapter:
            identifiers.append(identify_contents(self.adapter, (), self.adapter.find_weights(ADAPTER_WEIGHTS)))
        commit = self.requested.commit
        if commit and all(identifier == commit for identifier in identifiers):
            return commit
        settings = self.adapter and read_adapter_config(self.adapter) | {_BASE_MODEL_KEY: None}
        digest = fingerprint.hash_value([identifiers, settings])
        return f"{commit}+{digest}" if commit else f"files-{digest}"


def resolve_components(spec: ModelSpec, emit: Emit) -> ModelComponents:
    if pinned := _PINNED_REVISION.fullmatch(spec.revision or ""):
        spec = spec.replace_fields(revision=pinned[1])
    requested = hub.resolve_source(spec, emit, "Give --model the folder where the model is now.")
    adapter = requested if requested.has_file(ADAPTER_CONFIG) else None
    base = _resolve_base(adapter, emit) if adapter else requested
    if not (base.gguf or base.has_file(MODEL_CONFIG)):
        raise UserError(f"{base.spec.name} has no config.json. {_suggest_model_path(base.directory)}")
    if spec.tokenizer:
        tokenizer_spec = spec.replace_fields(name=spec.tokenizer, revision=None)
        hint = "Give --tokenizer a folder or a name on the hub."
        tokenizer = template = hub.resolve_source(tokenizer_spec, emit, hint, tokenizer_only=True)
    else:
        tokenizer = requested if requested.has_file(*hub.VOCABULARY_FILES) else base
        template = requested if requested != tokenizer and read_chat_template(requested) else tokenizer
    return ModelComponents(requested, base, adapter, tokenizer, template)


def read_chat_template(source: ModelSource) -> Any:
    """Return the chat template, or the named templates, without loading a vocabulary."""
    if source.has_file(*hub.TEMPLATE_FILES, "processor_config.json"):
        processor_config, _ = transformers.ProcessorMixin.get_processor_dict(source.directory)
        if template := processor_config.get("chat_template"):
            return template
    if source.has_file(hub.TOKENIZER_CONFIG):
        return get_tokenizer_config(source.directory).get("chat_template")
    return None


def read_adapter_config(adapter: ModelSource) -> dict[str, Any]:
    return dict(json.loads((adapter.directory / ADAPTER_CONFIG).read_bytes()))


def _resolve_base(adapter: ModelSource, emit: Emit) -> ModelSource:
    settings, name = read_adapter_config(adapter), adapter.spec.name
    if (kind := settings.get("peft_type")) != "LORA":
        raise UserError(
            f"{name} is an adapter of type {kind}, and only LORA is applied. "
            "If peft can merge it into its base, give --model the merged model."
        )
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        raise UserError(f"{name} is an adapter for {task}. Choose one that predicts tokens.")
    if not adapter.fetch_weights(ADAPTER_WEIGHTS, emit):
        raise UserError(
            f"{name} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS[0]}. Add the adapter's weights "
            f"or, if they are merged already, remove {ADAPTER_CONFIG}."
        )
    # Trainers often leave a copy of config.json beside an adapter that has no base weights.
    if adapter.has_file(MODEL_CONFIG) and adapter.fetch_weights(MODEL_WEIGHTS, emit):
        return adapter
    hint = f'Set "{_BASE_MODEL_KEY}" in {adapter.directory / ADAPTER_CONFIG} to the base model.'
    if not settings.get(_BASE_MODEL_KEY):
        raise UserError(f"{name} is an adapter that names no base. {hint}")
    spec = adapter.spec.replace_fields(name=settings[_BASE_MODEL_KEY], revision=settings.get("revision"))
    if adapter.has_file(*hub.VOCABULARY_FILES):  # the base's tokenizer files are then not required
        spec = spec.replace_fields(tokenizer=name)
    base = hub.resolve_source(spec, emit, hint)
    if base.has_file(ADAPTER_CONFIG):
        raise UserError(f"The base of {name} has an adapter of its own. Merge that one first.")
    return base


def _suggest_model_path(directory: Path) -> str:
    checkpoints = sorted(directory.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
    if checkpoints:
        return f"Give --model one of its checkpoints, such as {checkpoints[-1]}."
    return "Give --model a folder made by save_pretrained, or the path of a .gguf file."
