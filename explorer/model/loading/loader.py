"""Loading of a model by name, including its self-check."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
import transformers

from explorer import __version__
from explorer.core.events import Emit, Progress
from explorer.core.model import ModelInfo, ModelSpec
from explorer.errors import UserError
from explorer.model import memory
from explorer.model.execution.executor import Executor
from explorer.model.kernels.precision import use_exact_arithmetic
from explorer.model.loading import vocabulary
from explorer.model.loading.building import ModelBuilder
from explorer.model.loading.components import resolve_components
from explorer.model.loading.download import create_progress_bar
from explorer.model.loading.placement import DeviceSelector
from explorer.model.loading.self_check import select_executor
from explorer.model.structure.discovery import ModelStructure
from explorer.model.structure.module_patching import patch_modules

_DEFAULT_CONTEXT_LIMIT = 131_072


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    structure: ModelStructure
    executor: Executor
    tokenizer: Any
    stop_ids: frozenset[int]


def load_model(spec: ModelSpec, emit: Emit) -> LoadedModel:
    try:
        with use_exact_arithmetic(), _isolate_side_effects(emit):
            return _load_and_check(spec, emit)
    except UserError:
        raise
    except Exception as error:  # third-party files and unknown families can fail in any way
        memory.reraise_out_of_memory(error)
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, ImportError):
            raise UserError(f"{spec.name} needs a package that is not installed: {reason}") from error
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{spec.name} needs to run code from its own repository. "
                "If you trust it, name it with --model and pass --trust-remote-code."
            ) from error
        raise UserError(
            f"{spec.name} cannot be used ({type(error).__name__}: {reason}). Choose another model."
        ) from error


@contextmanager
def _isolate_side_effects(emit: Emit) -> Iterator[None]:
    """Suppress warnings, send progress to `emit`, and preserve the caller's RNG state."""
    bar = create_progress_bar("loading weights", emit)
    previous_hook = transformers.logging.set_tqdm_hook(lambda _, args, kwargs: bar(*args, **kwargs))
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        transformers.logging.set_tqdm_hook(previous_hook)


def _load_and_check(spec: ModelSpec, emit: Emit) -> LoadedModel:
    # Validate as much as possible before the weights are downloaded.
    components = resolve_components(spec, emit)
    builder = ModelBuilder(components)
    ModelStructure(builder.skeleton)
    device_selector = DeviceSelector(spec, builder.size)
    device_selector.plan_placement(torch.bfloat16)
    tokenizer = vocabulary.load_tokenizer(components, builder.config)
    if spec.chat_template:
        vocabulary.replace_chat_template(tokenizer, spec.chat_template)

    built = builder.build_model(device_selector, emit)
    model = built.model
    patch_modules(model)
    memory.retain_freed_memory()
    vocabulary.install_token_checks(model.get_input_embeddings(), tokenizer)
    emit(Progress("checking the model"))
    structure = ModelStructure(model)
    executor = select_executor(structure)
    versions = [(name, version(name)) for name in ("torch", "transformers")]
    info = ModelInfo(
        name=components.requested.name,
        revision=components.compute_revision(emit),
        device=built.device,
        precision=built.precision,
        context_limit=getattr(structure.config, "max_position_embeddings", _DEFAULT_CONTEXT_LIMIT),
        layout=structure.layout,
        versions=(("decision-explorer", __version__), *versions),
        tokenizer=components.tokenizer.name if spec.tokenizer else None,
        is_incremental=executor.is_incremental,
        chat_template=spec.chat_template,
    )
    return LoadedModel(info, structure, executor, tokenizer, _get_stop_ids(model, tokenizer))


def _get_stop_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset(token_id for token_id in [*listed, tokenizer.eos_token_id] if token_id is not None)
