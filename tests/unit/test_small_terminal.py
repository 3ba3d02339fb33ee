"""At 80×24, in four panes or maximised, no view cuts a line of its own."""

import pytest

from explorer import paths
from explorer.files import read_toml
from explorer.views import registry
from explorer.views.listing import ListView
from explorer.views.rendering.lines import get_width
from explorer.views.rendering.themes import Palette, Theme
from explorer.views.view import Frame
from tests.support.drivers import read_steps

PALETTE = Palette.from_theme(read_toml(paths.get_bundled_directory("themes") / "light.toml", Theme))


def iter_renderings(tour, width, height):
    for step in read_steps(paths.get_bundled_directory("sessions") / f"{tour}.session"):
        snapshot = registry.restore_snapshot(step.snapshot)
        for view in (v for pane in registry.PANES for v in registry.list_views(snapshot, pane)):
            drawn = view.render_lines(registry.with_view(snapshot, view), Frame(PALETTE, width, height, True))
            if not isinstance(drawn, str):
                yield view, drawn


@pytest.mark.parametrize("size", [(38, 7), (78, 16)])
@pytest.mark.parametrize("tour", ["calculator-tour", "gpt2-names-tour", "reasoning-tour"])
def test_keys_and_captions_fit(tour, size):
    checked = set()
    for view, lines in iter_renderings(tour, *size):
        # A list's rows end in the user's own text, which may be of any length.
        for line in [lines[0], lines[-1]] if isinstance(view, ListView) else lines:
            assert get_width(line) <= size[0], (view.name, line)
        checked.add(view.name)
    assert {"overview", "lens", "neurons", "words"} <= checked


def test_a_figure_in_the_margin_stands_beside_its_own_sentence_alone():
    rows = {
        " ".join("".join(segment.text for segment in line).split())
        for view, lines in iter_renderings("calculator-tour", 78, 24)
        if view.name == "words"
        for line in lines
    }
    assert "system You have one tool, a calculator. −1.51" in rows
    assert "Never do arithmetic yourself. −0.79" in rows
