"""The help page: each pane's meaning, limitations and keys."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from explorer.keys import ACTIONS
from explorer.tui.keymap import Keymap
from explorer.views.rendering.themes import Palette
from explorer.views.view import View


def build_help_page(view: View, keymap: Keymap, palette: Palette) -> Group:
    sections = {"This pane": [ACTIONS[name] for name in view.keys.split()]}
    for action in ACTIONS.values() if view.pane != "study" else ():
        sections.setdefault(action.group, []).append(action)
    keys = Table.grid(padding=(0, 2))
    for section, actions in sections.items():
        keys.add_row()
        keys.add_row("", Text(section, palette.strong))
        for action in actions:
            keys.add_row(Text(" ".join(keymap.get_keys(action.name)), palette.accent), action.title)
    return Group(Text(view.meaning), Text.assemble("\n", ("What it cannot prove. ", palette.warning), view.limit), keys)
