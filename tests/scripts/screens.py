"""Writes the screen snapshots of the bundled tours: `make screens`."""

import asyncio
from pathlib import Path

from explorer.session import catalogue
from tests.support.drivers import create_replay_app, get_screen_text, press_keys, run_app

SNAPSHOT_DIRECTORY = Path(__file__).parents[1] / "data" / "screens"
TOUR_NAMES = ("calculator-tour", "gpt2-names-tour", "reasoning-tour")


async def render_tour(name):
    """Return the text of every step at 80×24, as the app replays it."""
    app, screens = create_replay_app(catalogue.find_session(name)), []
    async with run_app(app, (80, 24)) as pilot:
        for _ in range(app.stage.source.session.length):
            screens.append("\n".join(line.rstrip() for line in get_screen_text(app).splitlines()))
            await press_keys(pilot, "full_stop")
    return f"\n{'=' * 80}\n".join(screens) + "\n"


if __name__ == "__main__":
    SNAPSHOT_DIRECTORY.mkdir(exist_ok=True)
    for name in TOUR_NAMES:
        (SNAPSHOT_DIRECTORY / f"{name}.txt").write_text(asyncio.run(render_tour(name)))
