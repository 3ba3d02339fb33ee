"""Resolution of a model name to files: a local directory, the offline cache or the hub."""

import glob
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import filter_repo_objects
from transformers import PreTrainedConfig, utils
from transformers.utils.hub import get_checkpoint_shard_files

from explorer.core.events import Emit
from explorer.core.model import ModelSpec
from explorer.errors import UserError
from explorer.model.loading.download import describe_error, download_snapshot
from explorer.paths import expand_user

MODEL_CONFIG = utils.CONFIG_NAME
GENERATION_CONFIG = utils.GENERATION_CONFIG_NAME
ADAPTER_CONFIG = utils.ADAPTER_CONFIG_NAME
TOKENIZER_CONFIG = "tokenizer_config.json"
# Each in the order in which transformers and peft look for them. An index lists shards.
MODEL_WEIGHTS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
ADAPTER_WEIGHTS = (utils.ADAPTER_SAFE_WEIGHTS_NAME, utils.ADAPTER_WEIGHTS_NAME)
TOKENIZER_JSON = "tokenizer.json"
VOCABULARY_FILES = (TOKENIZER_JSON, "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
_NAMED_TEMPLATES = f"{utils.CHAT_TEMPLATE_DIR}/*"
TEMPLATE_FILES = ("chat_template.*", _NAMED_TEMPLATES)
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_LOCAL_PATH_PATTERN = re.compile(r"[/~]|\.\.?/|.*/.*/|.*/$")  # what cannot be a name on the hub


@dataclass(frozen=True)
class ModelSource:
    """A directory or repository whose small files are local, enough for early validation."""

    spec: ModelSpec
    directory: Path
    commit: str | None  # None for a local directory
    gguf: str | None = None  # a file that contains the whole model; other files are then ignored

    @property
    def name(self) -> str:
        """An identifier that resolves to this source from any working directory."""
        return self.spec.name if self.commit else str(self.directory.resolve() / (self.gguf or ""))

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for transformers' `from_pretrained`."""
        file = {"gguf_file": self.gguf} if self.gguf else {}
        return {"trust_remote_code": self.spec.trust_remote_code, **file}

    def find_files(self, *patterns: str) -> list[Path]:
        matches = {path for pattern in patterns for path in self.directory.glob(pattern)}
        return [] if self.gguf else sorted(filter(Path.is_file, matches))

    def has_file(self, *patterns: str) -> bool:
        return bool(self.find_files(*patterns))

    def find_weights(self, names: tuple[str, ...]) -> list[Path]:
        """Return the files that `from_pretrained` reads, or none if one of them is missing."""
        if self.gguf:
            return [self.directory / self.gguf]
        checkpoint = self._select_checkpoint(names, self._is_present)
        shards = self._list_shards(checkpoint) if checkpoint else []
        return [self.directory / name for name in shards] if all(map(self._is_present, shards)) else []

    def fetch_weights(self, names: tuple[str, ...], emit: Emit) -> list[Path]:
        if not self.find_weights(names):
            listing = self.list_repository() or []
            if checkpoint := self._select_checkpoint(names, listing.__contains__):
                self.fetch_files([checkpoint], emit)
                self.fetch_files(self._list_shards(checkpoint), emit)
        return self.find_weights(names)

    def list_repository(self) -> list[str] | None:
        """Return the commit's file names, if the cache has their listing. Uses no network."""
        if not self.commit:
            return None
        try:
            return [file.path for file in get_cached_repo_tree(self.spec.name, revision=self.commit)]
        except errors.CachedRepoTreeNotFoundError:
            return None

    def list_missing_files(self, patterns: Iterable[str]) -> list[str]:
        """Return the names in the repository's listing that match and are not downloaded."""
        names = filter_repo_objects(self.list_repository() or [], allow_patterns=list(patterns))
        return [name for name in names if not self._is_present(name)]

    def fetch_files(self, names: Iterable[str], emit: Emit) -> None:
        if missing := self.list_missing_files(map(glob.escape, names)):
            pinned = self.spec.replace_fields(revision=self.commit)
            download_snapshot(pinned, emit, allow_patterns=list(map(glob.escape, missing)))

    def _is_present(self, name: str) -> bool:
        return (self.directory / name).is_file()

    def _select_checkpoint(self, names: tuple[str, ...], exists: Callable[[str], bool]) -> str | None:
        if names == MODEL_WEIGHTS and self.has_file(MODEL_CONFIG):
            config, _ = PreTrainedConfig.get_config_dict(self.directory)
            if explicit_name := config.get("transformers_weights"):
                names = (explicit_name,)
        return next(filter(exists, names), None)

    def _list_shards(self, checkpoint: str) -> list[str]:
        if not checkpoint.endswith(".index.json"):
            return [checkpoint]
        _, metadata = get_checkpoint_shard_files(self.directory, self.directory / checkpoint)
        return sorted(set(metadata["weight_map"].values()))


def resolve_source(spec: ModelSpec, emit: Emit, hint: str, *, tokenizer_only: bool = False) -> ModelSource:
    """Return the source for `spec`. `hint` ends the error message for an invalid path."""
    directory = expand_user(spec.name)
    if directory.is_dir():
        return ModelSource(spec, directory, None)
    if directory.is_file() and directory.suffix == ".gguf":
        return ModelSource(spec, directory.parent, None, directory.name)
    if directory.is_file():
        raise UserError(f"{spec.name} is a file, and a folder is needed. {hint}")
    if _LOCAL_PATH_PATTERN.match(spec.name):
        raise UserError(f"{spec.name} does not exist. {hint}")
    cached = _find_cached_snapshot(spec)
    if cached is None or not _has_primary_files(cached, tokenizer_only):
        return _fetch_small_files(spec, spec.revision, cached, emit)
    if _is_complete(cached, tokenizer_only):
        return cached
    try:  # at the cached commit, so that the weights need no second download
        return _fetch_small_files(spec, cached.commit, cached, emit)
    except UserError:
        # A cache that was copied from another machine may lack the records that prove it complete.
        if cached.list_repository() is None and _has_tokenizer(cached):
            return cached
        raise


def _find_cached_snapshot(spec: ModelSpec) -> ModelSource | None:
    try:
        directory = snapshot_download(spec.name, revision=spec.revision, local_files_only=True, allow_patterns=[])
    except errors.LocalEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise UserError(describe_error(spec, error)) from error
    return ModelSource(spec, Path(directory), Path(directory).name)


def _has_primary_files(cached: ModelSource, tokenizer_only: bool) -> bool:
    if tokenizer_only:
        return cached.has_file(*VOCABULARY_FILES)
    if cached.has_file(ADAPTER_CONFIG):
        return bool(cached.find_weights(ADAPTER_WEIGHTS))
    return cached.has_file(MODEL_CONFIG) and bool(cached.find_weights(MODEL_WEIGHTS))


def _has_tokenizer(cached: ModelSource) -> bool:
    return cached.has_file(*VOCABULARY_FILES) or bool(cached.spec.tokenizer)


def _is_complete(cached: ModelSource, tokenizer_only: bool) -> bool:
    """Return whether the cache proves that no file which affects the results is missing.

    Other programs share the cache and download only the files that they read. peft, for one,
    leaves out an adapter's tokenizer and chat template.
    """
    needs_tokenizer = tokenizer_only or not cached.spec.tokenizer
    required = [] if tokenizer_only else [MODEL_CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG]
    if needs_tokenizer:
        required += [*TOKENIZER_SETTINGS, TOKENIZER_JSON, utils.CHAT_TEMPLATE_FILE]
    if cached.list_repository() is None:
        # transformers records each file that it looked for and the hub did not have.
        return (
            _has_tokenizer(cached)
            and not cached.has_file(ADAPTER_CONFIG)
            and all(try_to_load_from_cache(cached.spec.name, name, revision=cached.commit) for name in required)
        )
    if needs_tokenizer:
        required += [_NAMED_TEMPLATES] if cached.has_file(utils.CHAT_TEMPLATE_FILE) else TEMPLATE_FILES
        if not cached.has_file(TOKENIZER_JSON):
            required += [*VOCABULARY_FILES, "merges.txt"]
    if cached.spec.trust_remote_code:
        required.append("*.py")
    return not set(cached.list_missing_files(required)) & set(_list_missing_small_files(cached))


def _fetch_small_files(spec: ModelSpec, revision: str | None, cached: ModelSource | None, emit: Emit) -> ModelSource:
    directory = download_snapshot(
        spec.replace_fields(revision=revision),
        emit,
        allow_patterns=[MODEL_CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG],
        # Otherwise a failure to list the repository returns the partial snapshot, and no error.
        force_download=cached is not None and cached.list_repository() is None,
    )
    source = ModelSource(spec, directory, directory.name)
    source.fetch_files(_list_missing_small_files(source), emit)
    return source


def _list_missing_small_files(source: ModelSource) -> list[str]:
    """Other subdirectories hold checkpoints and exports, which transformers does not read."""
    names = source.list_missing_files(_SMALL_FILES + ["*.py"] * source.spec.trust_remote_code)
    return [name for name in names if name.rpartition("/")[0] in ("", utils.CHAT_TEMPLATE_DIR)]
