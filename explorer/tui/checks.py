"""The check screen, and the handler that opens it."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from textual.app import App

from explorer.controller import jobs
from explorer.controller.replay import Replay
from explorer.datasets.prompts import PromptFile
from explorer.tui.dialogs import InputDialog
from explorer.tui.screens import ExplorerScreen, Handlers, PageScreen
from explorer.tui.stage import UiContext
from explorer.workspace import checks


class CheckScreen(PageScreen):
    def __init__(self, stage: UiContext) -> None:
        super().__init__(stage, "check")

    def get_page_handlers(self) -> Handlers:
        return {
            "try": self.app.pop_screen,
            "select": self._open_selected_question,
            "sweep": lambda: self.stage.live.apply_action(jobs.start_blame),
            "ask": lambda: self.app.push_screen(_create_file_dialog(self.stage, lambda: None)),
        }

    async def _open_selected_question(self) -> None:
        view, frame = self.pane.view, self.pane.frame
        if view.handle_select(self.stage.snapshot, frame) is None:
            return
        if isinstance(self.stage.source, Replay):
            await self.app.run_action("act('go_live')")
        self.stage.live.apply_action(view.handle_select, frame)
        await self.app.pop_screen()


def create_handlers(app: App[Any], stage: UiContext, explorer: ExplorerScreen) -> dict[str, Callable[[], Any]]:
    async def show_screen() -> None:
        await app.push_screen(CheckScreen(stage))

    def run_check() -> Awaitable[Any]:
        snapshot = stage.snapshot
        if not (snapshot.state.checks and (snapshot.recorded or snapshot.decision is None)):
            live = stage.live
            if not checks.has_questions(snapshot):
                return app.push_screen(_create_file_dialog(stage, show_screen))
            live.apply_action(jobs.start_check)
        return show_screen()

    return {"try": run_check}


def _create_file_dialog(stage: UiContext, on_started: Callable[[], Awaitable[None] | None]) -> InputDialog:
    live = stage.live

    def check_file(text: str) -> Awaitable[None] | None:
        prompt_set = checks.read_questions(live.snapshot, PromptFile(Path(text.strip().strip("'\"")), any_step=True))
        live.apply_action(jobs.start_check, prompt_set)
        return on_started()

    return InputDialog("File of questions", check_file, placeholder="questions.csv, with prompt and expected")
