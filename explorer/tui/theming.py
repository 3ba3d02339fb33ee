"""Applying a theme file both to Textual's widgets and to what the panes draw."""

from collections.abc import Awaitable
from typing import Any, Protocol

from rich.color import ANSI_COLOR_NAMES, Color
from textual.app import App
from textual.theme import BUILTIN_THEMES
from textual.theme import Theme as WidgetTheme

from explorer.config import DEFAULT_THEME, save_theme
from explorer.keys import get_key
from explorer.tui.dialogs import ChoiceDialog
from explorer.views.rendering.themes import Palette, Theme, load_themes

_TERMINAL_COLOURS = {"default", *(name for name, number in ANSI_COLOR_NAMES.items() if number < 16)}


class PaletteHolder(Protocol):
    palette: Palette


class ThemeManager:
    def __init__(self, app: App[Any], stage: PaletteHolder, name: str) -> None:
        self._app, self._stage = app, stage
        self._themes, self.faults = load_themes()
        if name not in self._themes:
            self.faults.append(f"The theme '{name}' cannot be used. Press {get_key('theme')} to choose another.")
        self._apply_theme(name if name in self._themes else DEFAULT_THEME)

    def open_theme_dialog(self) -> Awaitable[None]:
        self._themes, errors = load_themes()
        if errors:
            self._app.notify(" ".join(errors), severity="error", timeout=20)
        return self._app.push_screen(
            ChoiceDialog("Theme", [(n, n) for n in self._themes], self._apply_and_save, self._name)
        )

    def _apply_and_save(self, name: str) -> None:
        self._apply_theme(name)
        save_theme(name)

    def _apply_theme(self, name: str) -> None:
        self._name, colour = name, not self._app.no_color
        theme = self._themes[name if colour else "terminal"]
        self._stage.palette = Palette.from_theme(theme, colour=colour)
        widget_theme = _to_widget_theme(theme)
        self._app.register_theme(widget_theme)
        self._app.theme = widget_theme.name


def _to_widget_theme(theme: Theme) -> WidgetTheme:
    def to_css_colour(name: str) -> str:
        return f"ansi_{name}" if name in _TERMINAL_COLOURS else Color.parse(name).get_truecolor().hex

    uses_terminal_colours = theme.background == "default"
    variables = BUILTIN_THEMES["ansi-dark"].variables if uses_terminal_colours else {}
    return WidgetTheme(
        name=f"explorer-{hash(theme):x}",  # an edited file is a new theme
        ansi=uses_terminal_colours,
        dark=theme.dark,
        primary=to_css_colour(theme.accent),
        secondary=to_css_colour(theme.muted),
        accent=to_css_colour(theme.accent),
        success=to_css_colour(theme.first),
        warning=to_css_colour(theme.warning),
        error=to_css_colour(theme.error),
        foreground=to_css_colour(theme.text),
        background=to_css_colour(theme.background),
        surface=to_css_colour(theme.background),
        panel=to_css_colour(theme.surface),
        boost=to_css_colour(theme.background) if uses_terminal_colours else None,
        variables=variables,
    )
