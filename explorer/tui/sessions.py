"""The app's life cycle: worker, autosave, and switching between replay and live mode."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from textual.app import App
from textual.events import Callback

from explorer.controller.live import Listener, LiveExploration
from explorer.controller.replay import Replay
from explorer.controller.resume import resume_session
from explorer.core.events import Event, Failure
from explorer.core.model import ModelSpec
from explorer.engine.subprocess_client import SubprocessClient
from explorer.errors import UserError
from explorer.formatting import format_count, truncate_text
from explorer.keys import get_key
from explorer.session import catalogue
from explorer.session.autosave import Autosave
from explorer.session.store import SessionReader
from explorer.tui.checks import CheckScreen
from explorer.tui.dialogs import ChoiceDialog, InputDialog, confirm_overwrite
from explorer.tui.screens import PageScreen, StudyScreen
from explorer.tui.stage import UiContext

_PICKER_ROWS = 200
_STEP_SECONDS = 1.5
_CHARACTERS_PER_SECOND = 25  # a step stays long enough for its note to be read


class SessionController:
    def __init__(self, app: App[Any], stage: UiContext, listener: Listener, spec: ModelSpec) -> None:
        """`spec` is used when a replay is resumed live."""
        self._app, self._stage, self._listener, self._spec = app, stage, listener, spec
        self.worker: SubprocessClient | None = None
        self._saved_as = ""
        self._player: asyncio.TimerHandle | None = None

    def get_handlers(self) -> dict[str, Callable[[], Any]]:
        return {
            "previous_step": lambda: self._seek_step(self._replay.number - 1),
            "next_step": lambda: self._seek_step(self._replay.number + 1),
            "first_step": lambda: self._seek_step(0),
            "last_step": lambda: self._seek_step(self._replay.session.length),
            "seek": lambda: self._app.push_screen(
                InputDialog(f"Step, from 1 to {self._replay.session.length}", self._seek_from_input)
            ),
            "play": self._toggle_playback,
            "save": self._ask_name,
            "note": self._ask_note,
            "open": self._open_session_picker,
            "go_live": self.resume_live,
        }

    def attach_source(self) -> None:
        """Attach to the current source and autosave, and start a worker if it is live."""
        source, autosave = self._stage.source, self._stage.autosave
        source.listener = self._listener
        if autosave is not None:
            autosave.on_problem = partial(self._post_callback, self._report_autosave_status)
        if isinstance(source, LiveExploration):
            self.start_worker()
        self._listener.changed()

    async def show_matching_screen(self) -> None:
        snapshot = self._stage.snapshot
        is_check = bool(snapshot.state.checks) and not snapshot.conversation.threads
        screen_class = StudyScreen if snapshot.is_study else CheckScreen if is_check else None
        if isinstance(current := self._app.screen, PageScreen) and type(current) is not screen_class:
            await self._app.pop_screen()
        if screen_class and type(current) is not screen_class:
            await self._app.push_screen(screen_class(self._stage))

    def close_source(self) -> None:
        self._pause_playback()
        self._stop_worker()
        if self._stage.autosave is not None:
            self._stage.autosave.close()
        if isinstance(self._stage.source, Replay):
            self._stage.source.session.close()

    def start_worker(self) -> None:
        self._stop_worker()
        worker = self.worker = SubprocessClient(self._stage.live.spec)
        worker.start_listener(
            partial(self._post_callback, self._on_event, worker), partial(self._post_callback, self._on_crash, worker)
        )
        self._stage.live.connect_worker(worker)

    def resume_live(self) -> None:
        source = self._stage.source
        if isinstance(source, Replay):
            self._switch_source(*resume_session(source.session, self._spec, source.number))
        elif source.requests is None:
            self.start_worker()
        elif not source.restart_stopped():
            raise UserError("The worker is running.")

    def _switch_source(self, source: LiveExploration | Replay, autosave: Autosave | None) -> None:
        self.close_source()
        self._stage.source, self._stage.autosave = source, autosave
        self.attach_source()

    def _post_callback(self, callback: Callable[..., None], *args: Any) -> None:
        """Schedule `callback(*args)` on the app's event loop. Thread-safe."""
        self._app.post_message(Callback(partial(callback, *args)))

    def _on_event(self, worker: SubprocessClient, number: int, event: Event) -> None:
        if worker is self.worker:
            self._stage.live.on_event(number, event)

    def _on_crash(self, worker: SubprocessClient, reason: str) -> None:
        if worker is self.worker:
            self._stage.live.disconnect_worker(reason)
            self._listener.failed(Failure(f"{reason} Your work is kept. Press {get_key('go_live')} to restart it."))

    def _stop_worker(self) -> None:
        if self.worker is not None:
            self.worker.close()
            self.worker = None

    def _report_autosave_status(self) -> None:
        if self._stage.autosave and (problem := self._stage.autosave.problem):
            self._listener.failed(
                Failure(f"{problem} Your work is still here: press {get_key('save')} and give a path elsewhere.")
            )
        self._listener.changed()

    def _ask_note(self) -> Awaitable[None]:
        """Ask for a note on the current step, even if later steps begin during typing."""
        live = self._stage.live
        write = partial(live.set_note, live.journal.number)
        return self._app.push_screen(InputDialog("Note on this step", write, live.journal.note, may_be_empty=True))

    def _ask_name(self) -> Awaitable[None]:
        _ = self._stage.live
        hint = "a name, or a path such as ./mine.session"
        return self._app.push_screen(InputDialog("Save as", self._confirm_and_save, self._saved_as, hint))

    async def _confirm_and_save(self, name: str) -> None:
        path, self._saved_as = catalogue.resolve_save_path(name.strip()), name
        if confirmation := confirm_overwrite(self._app, path, self._save_session):
            await confirmation

    def _save_session(self, path: Path) -> None:
        def report_result(error: BaseException | None) -> None:
            if error is None:
                self._app.notify(f"Saved to {path}")
            else:
                self._listener.failed(Failure(str(error)))

        if self._stage.autosave is not None:
            self._stage.autosave.save_as(path).add_done_callback(
                lambda future: self._post_callback(report_result, future.exception())
            )

    async def _open_session_picker(self) -> None:
        if self._stage.unsaved:
            raise UserError(f"This session is not saved. Press {get_key('save')} and save it elsewhere first.")
        choices = [
            (
                f"{e.path.stem}  {e.date}  {format_count(e.steps, 'step')}  "
                f"{e.model.rpartition('/')[2]}  {truncate_text(e.question, 60)}",
                e.path,
            )
            for e in await asyncio.to_thread(catalogue.list_sessions, _PICKER_ROWS)
        ]
        await self._app.push_screen(ChoiceDialog("Replay a session", choices, self._open_session))

    def _open_session(self, path: Path) -> Awaitable[None]:
        self._switch_source(Replay(SessionReader(path)), None)
        return self.show_matching_screen()

    @property
    def _replay(self) -> Replay:
        if not isinstance(self._stage.source, Replay):
            raise UserError(f"This works in a replay. Press {get_key('open')} to open a session.")
        return self._stage.source

    def _seek_step(self, number: int) -> None:
        self._pause_playback()
        self._replay.seek_step(number)

    def _seek_from_input(self, text: str) -> None:
        length = self._replay.session.length
        if not (text.strip().isdecimal() and len(text) < 12 and 1 <= int(text) <= length):
            raise UserError(f"Give a number from 1 to {length}.")
        self._seek_step(int(text) - 1)

    def _toggle_playback(self) -> None:
        replay = self._replay
        if replay.playing:
            self._pause_playback()
        else:
            self._play_step(replay.number + 1 if replay.number + 1 < replay.session.length else 0)

    def _play_step(self, number: int) -> None:
        replay = self._replay
        try:
            self._seek_step(number)
        except UserError as error:
            self._listener.failed(Failure(str(error)))
            return
        replay.playing = number + 1 < replay.session.length
        if replay.playing:
            seconds = _STEP_SECONDS + len(replay.step.note) / _CHARACTERS_PER_SECOND
            self._player = asyncio.get_running_loop().call_later(seconds, self._play_step, number + 1)

    def _pause_playback(self) -> None:
        if self._player is not None:
            self._player.cancel()
        if isinstance(self._stage.source, Replay):
            self._stage.source.playing = False
