"""Takes the README's picture from the real app on the default model: `make screenshot`."""

import asyncio
import os
import re
import tempfile
from pathlib import Path

from tests.support.drivers import create_live_app, press_keys, run_app, wait_until_idle


async def main():
    async with run_app(create_live_app(), size=(150, 48)) as pilot:
        await wait_until_idle(pilot, ignore=lambda _: False)
        await press_keys(pilot, "!", "r")
        picture = pilot.app.export_screenshot()
    without_web_fonts = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    Path("docs/screenshot.svg").write_text(without_web_fonts.replace("Fira Code", "DejaVu Sans Mono, Menlo"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_DATA_HOME"] = os.environ["XDG_CONFIG_HOME"] = folder
        asyncio.run(main())
