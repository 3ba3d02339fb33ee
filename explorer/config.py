"""The user's settings file."""

from pathlib import Path

import msgspec

from explorer import paths
from explorer.files import read_text, read_toml, replace_atomically

DEFAULT_THEME = "dark"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str = DEFAULT_MODEL
    theme: str = DEFAULT_THEME
    keys: dict[str, str] = {}


def get_config_path() -> Path:
    return paths.get_config_directory() / "config.toml"


def load_config() -> Config:
    return read_toml(get_config_path(), Config) if get_config_path().exists() else Config()


def save_theme(name: str) -> None:
    """Save the theme `name`, preserving the file's comments and other settings."""
    import tomlkit  # slow to import, and needed only here

    path = get_config_path().resolve()
    document = tomlkit.parse(read_text(path) if path.exists() else "")
    document["theme"] = name
    paths.make_private_directory(path.parent)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(tomlkit.dumps(document), encoding="utf-8")
