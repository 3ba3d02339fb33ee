"""Theme files, and the styles derived from them."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
from rich.color import Color, ColorParseError
from rich.style import Style

from explorer import paths
from explorer.errors import UserError
from explorer.files import read_toml


class Theme(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    dark: bool
    background: str
    surface: str
    text: str
    muted: str
    accent: str
    first: str
    second: str
    warning: str
    error: str
    ramp: Annotated[tuple[str, ...], msgspec.Meta(min_length=5, max_length=5)]
    diverging: Annotated[tuple[str, ...], msgspec.Meta(min_length=6, max_length=6)]

    def __post_init__(self) -> None:
        for key, value in msgspec.structs.asdict(self).items():
            for colour in () if key == "dark" else [value] if isinstance(value, str) else value:
                try:
                    Color.parse(colour)
                except ColorParseError:
                    raise ValueError(f"`{key}`: '{colour}' is not a colour, such as #5fd7d7.") from None


def load_themes() -> tuple[dict[str, Theme], list[str]]:
    """Return the themes by name, and an error message for each invalid theme file."""
    themes, errors = {}, []
    for directory in (paths.get_bundled_directory("themes"), paths.get_config_directory() / "themes"):
        for path in sorted(directory.glob("*.toml")):
            try:
                themes[path.stem] = read_toml(path, Theme)
            except UserError as error:
                errors.append(str(error))
    return themes, errors


@dataclass(frozen=True, eq=False)
class Palette:
    colour: bool  # if not, glyphs and text styles must carry everything
    muted: Style
    strong: Style
    accent: Style
    options: tuple[Style, Style]
    warning: Style
    error: Style
    cursor: Style
    resting_cursor: Style
    ramp: tuple[Style, ...]
    ramp_tints: tuple[Style, ...]
    diverging: tuple[Style, ...]
    diverging_tints: tuple[Style, ...]

    @classmethod
    def from_theme(cls, theme: Theme, *, colour: bool = True) -> "Palette":
        def make_style(name: str, **attributes: bool) -> Style:
            return Style(color=name if colour else None, **attributes)  # type: ignore[arg-type]

        def make_tints(names: tuple[str, ...], plain: list[str]) -> tuple[Style, ...]:
            return tuple(map(_make_tint, names) if colour else map(Style.parse, plain))

        weights = ["none", "italic", "underline", "bold underline", "bold reverse"]
        signs = ["bold italic overline", "bold italic", "italic", "none", "underline", "bold underline"]
        has_surface = colour and not Color.parse(theme.surface).is_default
        return cls(
            colour=colour,
            muted=make_style(theme.muted, dim=not colour),
            strong=Style(bold=True),
            accent=make_style(theme.accent, bold=True),
            options=(make_style(theme.first), make_style(theme.second)),
            warning=make_style(theme.warning, bold=True),
            error=make_style(theme.error, bold=True),
            cursor=Style(reverse=True),
            resting_cursor=Style(bgcolor=theme.surface) if has_surface else Style(underline=True),
            ramp=tuple(map(make_style, theme.ramp)),
            ramp_tints=make_tints(theme.ramp, weights),
            diverging=tuple(map(make_style, theme.diverging)),
            diverging_tints=make_tints(theme.diverging, signs),
        )


def _make_tint(background: str) -> Style:
    red, green, blue = Color.parse(background).get_truecolor()
    is_light = 0.3 * red + 0.59 * green + 0.11 * blue > 125
    return Style(color="#000000" if is_light else "#ffffff", bgcolor=background)
