"""Writes the manual's tables of keys from the registry: `make keys`."""

from itertools import groupby
from pathlib import Path

from explorer.keys import ACTIONS

PAGE = Path(__file__).parents[2] / "docs/keys.md"


def render_tables():
    lines = []
    for group, actions in groupby(ACTIONS.values(), lambda action: action.group):
        lines += [f"## {group}", "", "| Key | Action | Does |", "|---|---|---|"]
        for action in actions:
            keys = " ".join(f"`{key}`" for key in action.keys)
            lines.append(f"| {keys} | `{action.name}` | {action.title} |")
        lines.append("")
    return "\n".join([*lines, "## Settings"])


if __name__ == "__main__":
    before, _, rest = PAGE.read_text().partition("## Intervene")
    PAGE.write_text(before + render_tables() + rest.partition("## Settings")[2])
