"""Locations of user files and bundled files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath

import platformdirs

from explorer.errors import UserError

_APP = "decision-explorer"
_PACKAGE = Path(__file__).parent


def get_config_directory() -> Path:
    return platformdirs.user_config_path(_APP)


def get_sessions_directory() -> Path:
    return platformdirs.user_data_path(_APP) / "sessions"


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path(_APP)


def get_checkpoints_directory() -> Path:
    return get_cache_directory() / "studies"


def get_fingerprints_directory() -> Path:
    return platformdirs.user_cache_path(_APP) / "fingerprints"


def get_bundled_directory(name: str) -> Path:
    """Return the bundled directory `name`, which is "themes" or "sessions".

    It is inside the package in a wheel, and beside it in a checkout.
    """
    installed = _PACKAGE / "bundled"
    return (installed if installed.is_dir() else _PACKAGE.parent) / name


def expand_user(path: str | Path) -> Path:
    """Expand `~` in `path`. Unlike `Path.expanduser`, keep an unknown user's `~name`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def make_private_directory(directory: Path) -> Path:
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        raise UserError(f"Cannot create {directory}: {error.strerror}.") from error
    return directory


def decode_file_name(name: str) -> str:
    """Return `name` as storable text: each byte that is not valid UTF-8 becomes an escape."""
    return os.fsencode(name).decode(errors="backslashreplace")


def shorten_paths(names: Sequence[str]) -> list[str]:
    """Return labels for `names`, with each absolute path cut to its shortest unique suffix."""
    all_parts = {PurePath(name).parts for name in names}

    def shorten_path(path: PurePath) -> str:
        other_parts = all_parts - {path.parts}
        for length in range(1, len(path.parts)):
            if all(parts[-length:] != path.parts[-length:] for parts in other_parts):
                return str(PurePath(*path.parts[-length:]))
        return str(path)

    labels = (shorten_path(PurePath(name)) if name.startswith("/") else name for name in names)
    return list(map(decode_file_name, labels))


def refuse_path_collisions(outputs: Mapping[str, Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """Raise `UserError` if two `outputs` name one file, or if one names a file of `inputs`.

    The keys of `outputs` are option names, such as "--save", for the message. `None` is ignored,
    and so is an input that is no existing file, such as the name of a bundled scenario.
    """
    input_paths = [expand_user(path) for path in inputs if path is not None]
    input_ids = {_get_file_id(path) for path in input_paths if os.path.isfile(path)}  # noqa: PTH113
    options_by_id: dict[object, str] = {}
    for option, path in outputs.items():
        if path is None:
            continue
        file_id = _get_file_id(path)
        if file_id in input_ids:
            raise UserError(f"{option} {path} is also an input file. Choose another name.")
        if (other_option := options_by_id.setdefault(file_id, option)) != option:
            raise UserError(f"{other_option} and {option} both name {path}. Choose two names.")


def _get_file_id(path: Path) -> object:
    """Return a value that is equal for all paths to one file, including through links."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
