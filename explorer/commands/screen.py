"""The commands that open the app."""

import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from textual.app import App
from textual.events import Callback

from explorer.config import Config, get_config_path, load_config
from explorer.controller.live import LiveExploration
from explorer.controller.replay import Replay
from explorer.controller.resume import resume_session as resume_session
from explorer.core.model import ModelSpec
from explorer.errors import UserError, prefix_errors
from explorer.formatting import escape_text
from explorer.paths import decode_file_name
from explorer.recording.follower import LogFollower, is_call_log
from explorer.session import catalogue
from explorer.session.autosave import Autosave
from explorer.session.store import SessionReader
from explorer.tui.app import ExplorerApp
from explorer.tui.call_list import CallListApp
from explorer.tui.keymap import Keymap
from explorer.tui.stage import UiContext
from explorer.views.call_list import CallList
from explorer.workspace.arguments import Arguments
from explorer.workspace.records import State

_GRACE_SECONDS = 3
# Textual writes from a thread, which by default waits 5 ms for each turn.
_SWITCH_INTERVAL_SECONDS = 0.0005
# Terminals that reorder right-to-left text would shift the panes' cells; this mode stops them.
_DISABLE_BIDI, _ENABLE_BIDI = "\x1b[8l", "\x1b[8h"


def explore(arguments: Arguments) -> None:
    if isinstance(arguments.messages, Path) and not arguments.has_selection and is_call_log(arguments.messages):
        sys.exit(_browse_calls(arguments.messages, arguments))
    sys.exit(_run_exploration(arguments.build_model_spec(), arguments.build_state(), arguments))


def _browse_calls(path: Path, arguments: Arguments) -> int:
    """Alternate between the list of the log's calls and the call that is opened. Return the exit status."""

    def load_call(number: int) -> tuple[ModelSpec, State]:
        selected = replace(arguments, call=number)
        return selected.build_model_spec(), selected.build_state()

    _require_terminal()
    follower, calls = LogFollower(path), CallList(decode_file_name(path.name))
    while True:
        config = load_config()
        app = CallListApp(follower, calls, load_call, _build_keymap(config), config.theme)
        with _configure_terminal(partial(_start_exit, app)):
            opened = app.run()
        if opened is None or app.return_code:
            return app.return_code or 0
        if status := _run_exploration(*opened, arguments):
            return status


def _run_exploration(spec: ModelSpec, state: State, arguments: Arguments) -> int:
    autosave = Autosave(catalogue.generate_session_path())
    # The model that is named here is not that of a session which is opened later.
    return _run_app(
        LiveExploration.from_state(spec, state, autosave.queue_step),
        autosave,
        replace(arguments, model=None, revision=None, tokenizer=None, messages=None, chat_template=None),
    )


def replay(name: str, arguments: Arguments) -> None:
    sys.exit(_run_app(Replay(SessionReader(catalogue.find_session(name))), None, arguments))


def resume(name: str | None, arguments: Arguments) -> None:
    with closing(SessionReader(catalogue.find_session(name))) as session:
        live, autosave = resume_session(session, _build_session_spec(arguments))
    sys.exit(_run_app(live, autosave, arguments))


def build_app(source: LiveExploration | Replay, autosave: Autosave | None, arguments: Arguments) -> ExplorerApp:
    config = load_config()
    return ExplorerApp(UiContext(source, autosave, _build_keymap(config)), _build_session_spec(arguments), config.theme)


def _build_keymap(config: Config) -> Keymap:
    with prefix_errors(get_config_path()):
        return Keymap(config.keys)


def _build_session_spec(arguments: Arguments) -> ModelSpec:
    """Return a spec with an empty name unless one was given, to use the session's model."""
    return arguments.build_model_spec().replace_fields(name=arguments.model or "")


def _require_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UserError("The explorer needs a terminal. Over SSH add -t; in a script use `report`.")


@contextmanager
def _configure_terminal(on_termination: Callable[[int], None]) -> Iterator[None]:
    """Prepare the terminal for an app. SIGHUP and SIGTERM call `on_termination` with their number."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda received, _: on_termination(received))
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    print(_DISABLE_BIDI, end="", flush=True)
    try:
        yield
    finally:
        with suppress(OSError):  # the terminal may be gone
            print(_ENABLE_BIDI, end="", flush=True)


def _run_app(source: LiveExploration | Replay, autosave: Autosave | None, arguments: Arguments) -> int:
    app = build_app(source, autosave, arguments)
    _require_terminal()
    drafts: list[Path] = []

    def handle_termination(number: int) -> None:
        with suppress(OSError, UserError):
            drafts.extend([catalogue.save_draft(app.draft)] if app.draft else [])
        _start_exit(app, number)

    try:
        with _configure_terminal(handle_termination):
            app.run()
    finally:
        app.sessions.close_source()
        with suppress(OSError):  # the terminal may be gone
            if app.stage.autosave and (message := _format_exit_message(app.stage.autosave)):
                print(escape_text(message), file=sys.stderr)
            for path in drafts:
                print(escape_text(f"What you were typing is in {path}."), file=sys.stderr)
    return app.return_code or 0


def _format_exit_message(autosave: Autosave) -> str:
    if autosave.problem:
        return f"The last steps were not saved. {autosave.problem}"
    if autosave.path is None:
        return ""
    name = shlex.quote(catalogue.get_session_name(autosave.path))
    return f"Saved to {autosave.path}. Continue with `decision-explorer resume {name}`."


def _start_exit(app: App[Any], signal_number: int) -> None:
    threading.Thread(target=_exit_app, args=(app, signal_number), daemon=True).start()


def _exit_app(app: App[Any], signal_number: int) -> None:
    """Exit on SIGHUP or SIGTERM. Textual handles neither, and may hang with no terminal."""
    app.post_message(Callback(partial(app.exit, return_code=128 + signal_number)))
    time.sleep(_GRACE_SECONDS)
    if isinstance(app, ExplorerApp) and app.stage.autosave:
        app.stage.autosave.close()
    os._exit(128 + signal_number)
