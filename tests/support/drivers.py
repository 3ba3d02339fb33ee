"""Ways to drive the product: headless, through the command line, and through the app."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from unittest.mock import patch

from explorer import cli
from explorer.analysis.why.queries import WhyQuery
from explorer.commands.headless import HeadlessRunner
from explorer.commands.screen import build_app
from explorer.controller.live import LiveExploration
from explorer.controller.replay import Replay
from explorer.engine.core import EngineCore
from explorer.session import catalogue
from explorer.session.autosave import Autosave
from explorer.session.store import SessionReader
from explorer.workspace.arguments import Arguments
from tests.support import tiny

TEXT = "When John and Mary went to the shops, John gave the bag to"
NAMES = (" Mary", " John")


def create_engine(model=None, **settings):
    return EngineCore(Arguments(model=model, **settings).build_model_spec())


_shared_engines = {}


def get_shared_engine(spec):
    """Return this process's engine for a real model with default settings, or else a new one.

    `verify` has other settings, so it never sees the caches of the run that it recomputes.
    """
    if spec.name not in tiny.REAL_MODELS or spec != Arguments(model=spec.name).build_model_spec():
        return EngineCore(spec)
    return _shared_engines.setdefault(spec, EngineCore(spec))


def start_exploration(engine, keep=lambda *_: None, **arguments):
    """A headless exploration that has settled. `engine` keeps its model for the next one."""
    state = Arguments(**arguments).build_state()
    run = HeadlessRunner(LiveExploration.from_state(engine.spec, state, keep), engine)
    run.run_until_idle()
    return run


def read_steps(path):
    with closing(SessionReader(path)) as reader:
        return list(reader.iter_steps())


def replace_snapshot_fields(step, **changes):
    return replace(step, snapshot=step.snapshot.replace_fields(**changes))


def run_command(capsys, *argv):
    """Exit status, standard output and standard error."""
    capsys.readouterr()
    with patch.object(sys, "argv", ["decision-explorer", *map(str, argv)]):
        try:
            cli.main()
        except SystemExit as exit:
            return (exit.code or 0, *capsys.readouterr())


def run_json_command(capsys, *argv):
    status, out, err = run_command(capsys, *argv, "--json")
    assert status == 0, err
    return json.loads(out)


def create_live_app(**arguments):
    autosave = Autosave(catalogue.generate_session_path())
    arguments = Arguments(**arguments)
    live = LiveExploration.from_state(arguments.build_model_spec(), arguments.build_state(), autosave.queue_step)
    return build_app(live, autosave, Arguments())


def create_replay_app(path):
    return build_app(Replay(SessionReader(path)), None, Arguments())


async def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.01)


def is_cause_search(query):
    """The app's own search for the cause is slow, and few tests look at it."""
    return isinstance(query, WhyQuery) and not query.is_first_only


async def wait_until_idle(pilot, ignore=is_cause_search):
    def is_idle():
        requests = getattr(pilot.app.stage.source, "requests", None)
        waiting = requests.open.values() if requests else ()
        return all(ignore(request.query) for request in waiting if request.is_awaited)

    await pilot.pause()
    await wait_until(is_idle)
    await pilot.pause()


async def press_keys(pilot, *keys, ignore=is_cause_search):
    """A string in a list is typed letter by letter."""
    for key in keys:
        await pilot.press(*(key[0] if isinstance(key, list) else [key]))
    await wait_until_idle(pilot, ignore)


@asynccontextmanager
async def run_app(app, size=(160, 48)):
    async with app.run_test(size=size) as pilot:
        await wait_until(lambda: app.stage.can_plot)
        await wait_until_idle(pilot)
        yield pilot


def get_screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


def get_notice(app):
    return app.stage.message[0] if app.stage.message else ""
