"""The model and the chat template of the server that wrote a log."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from explorer.errors import UserError
from explorer.files import read_text, strip_code_fence

_CONFIG_FILES = ("config.json", "adapter_config.json")
_WEIGHT_PATTERNS = ("*.safetensors", "*.bin")
_HUB_NAME = re.compile(r"[\w.-]{1,96}(/[\w.-]{1,96})?")


def is_local_model(name: str, revision: str | None = None) -> bool:
    """Return whether `name` is a model directory, a GGUF file or in the hub cache. Uses no network."""
    if not name or not name.isprintable() or name.startswith(("//", "\\\\")):  # a network share
        return False
    with suppress(OSError, ValueError):
        path = Path(name)
        if path.is_file():
            return path.suffix == ".gguf"
        if path.is_dir():
            return _has_model_files(path)
        if _HUB_NAME.fullmatch(name):
            from huggingface_hub import try_to_load_from_cache  # slow to import

            cached = (try_to_load_from_cache(name, file, revision=revision) for file in _CONFIG_FILES)
            return any(isinstance(file, str) and _has_model_files(Path(file).parent) for file in cached)
    return False


def _has_model_files(directory: Path) -> bool:
    has_config = any((directory / name).is_file() for name in _CONFIG_FILES)
    return has_config and any(any(directory.glob(pattern)) for pattern in _WEIGHT_PATTERNS)


def read_chat_template(path: Path) -> str:
    """Return the Jinja source in `path`: the whole file, or the `chat_template` of a JSON object."""
    text = strip_code_fence(read_text(path))
    source: object = text
    with suppress(ValueError, RecursionError):
        settings = msgspec.json.decode(text)
        source = settings.get("chat_template") if isinstance(settings, dict) else None
    if not (isinstance(source, str) and "messages" in source and "{%" in source):
        raise UserError(
            f"{path} holds no chat template. Give Jinja that reads `messages`, or JSON with that as `chat_template`."
        )
    return source
