"""Handlers for the actions that open a dialog or a page."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, get_args

from rich.console import Group
from rich.text import Text
from textual.app import App

from explorer.analysis.units.table import Order
from explorer.analysis.words.analysis import get_role_name
from explorer.controller.replay import Replay
from explorer.core.runs import Scale
from explorer.core.scenario import EVERY_OTHER, Pair
from explorer.datasets.vectors import parse_steering
from explorer.errors import UserError, require_value
from explorer.experiments.check.analysis import TryoutAnalysis
from explorer.experiments.study.summary import build_group_table, build_unit_table, summarize_study
from explorer.export import question_file, variant
from explorer.formatting import format_signed
from explorer.keys import get_key, insert_key_hints
from explorer.paths import expand_user
from explorer.state import selection
from explorer.state.parameters import list_findings
from explorer.state.selection import get_selected_message
from explorer.tui.dialogs import ChoiceDialog, Dialog, EditDialog, InputDialog, Page, confirm_overwrite, open_dialog
from explorer.tui.help import build_help_page
from explorer.tui.screens import ExplorerScreen, StudyScreen, get_top_screen
from explorer.tui.stage import UiContext
from explorer.views import report
from explorer.views.conversation import branches
from explorer.views.units import actions
from explorer.views.units.rows import COLUMNS
from explorer.workspace import conversations, edits, interventions
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


class DialogHandlers:
    def __init__(self, app: App[Any], stage: UiContext, explorer: ExplorerScreen) -> None:
        self._app, self._stage, self._explorer = app, stage, explorer
        self._questions_name = "questions.jsonl"  # the file that was last appended to

    def get_handlers(self) -> dict[str, Callable[[], Any]]:
        dialogs: dict[str, Callable[[], Dialog]] = {
            "sort": self._create_sort_dialog,
            "steer": self._create_steer_dialog,
            "scale": self._create_scale_dialog,
            "ask": self._create_question_dialog,
            "follow_up": self._create_follow_up_dialog,
            "options": self._create_options_dialog,
            "system_prompt": self._create_message_dialog,
            "contrast": self._create_current_contrast_dialog,
            "branches": self._create_branches_dialog,
            "findings": self._create_findings_page,
            "help": self._create_help_page,
        }
        return {
            name: partial(lambda create: self._app.push_screen(create()), factory) for name, factory in dialogs.items()
        }

    def _bind_action(self, action: Callable[[Snapshot, Any], ActionResult | None]) -> Callable[[Any], None]:
        live = self._stage.live
        return lambda value: live.apply_action(action, value)

    def _create_question_dialog(self) -> Dialog:
        live = self._stage.live

        def submit_question(question: str) -> Awaitable[None] | None:
            live.apply_action(conversations.ask_question, question)
            if not (prompts := live.snapshot.contrast_prompts):
                return None
            title = "Contrast for the new question; esc keeps this one"
            return open_dialog(self._app, self._create_contrast_dialog(title, prompts))

        return InputDialog("Ask a new question", submit_question)

    def _create_contrast_dialog(self, title: str, prompts: tuple[str, ...]) -> Dialog:
        live = self._stage.live

        def apply_contrast(text: str) -> None:
            live.apply_action(interventions.set_contrast, tuple(filter(str.strip, text.split("\n"))))

        return EditDialog(title, "\n".join(prompts), apply_contrast, selected=True)

    def _create_sort_dialog(self) -> Dialog:
        def apply_order(order: str) -> None:
            self._stage.source.apply_action(actions.sort_table, f"sort by {order}", order=order)

        choices = [(COLUMNS[order][2], order) for order in get_args(Order)]
        return ChoiceDialog("Sort by size of", choices, apply_order, self._stage.snapshot.display.order)

    def _create_steer_dialog(self) -> Dialog:
        live = self._stage.live
        return InputDialog(
            "Steer: UNIT=K, or FILE.safetensors=K",
            lambda text: live.apply_action(interventions.add_interventions, parse_steering(text)),
            f"L{live.snapshot.layer}.RESID=1",
        )

    def _create_scale_dialog(self) -> Dialog:
        live, pane = self._stage.live, self._explorer.pane
        place = pane.view.get_target(live.snapshot, pane.frame)

        def apply_scale(text: str) -> None:
            live.apply_action(interventions.apply_change, place, Scale.from_string(text))

        return InputDialog(f"Scale {place} by", apply_scale, placeholder="2, 0.5, -1")

    def _create_follow_up_dialog(self) -> Dialog:
        live = self._stage.live
        title = "The tool's result" if live.snapshot.conversation.stop == "tool input" else "Follow up"
        return InputDialog(title, self._bind_action(conversations.add_follow_up))

    def _create_options_dialog(self) -> Dialog:
        live, snapshot = self._stage.live, self._stage.snapshot.fresh
        decision, scenario = require_value(snapshot.decision), snapshot.conversation.scenario
        option_texts = [candidate.text for candidate in decision.candidates] or scenario.options
        pairs = [
            *([decision.spaced.pair] if decision.spaced else []),
            *combinations(scenario.options[:12], 2),
            *scenario.stages,
            *combinations(option_texts[:12], 2),
            (next(option for option in decision.pair if option != EVERY_OTHER), EVERY_OTHER),
        ]

        def apply_pair(pair: Pair) -> None:
            live.apply_action(conversations.place_decision, decision.thread, decision.position, pair)

        def ask_second(first: str) -> Awaitable[None]:
            title = "Second option, or * for all other tokens"
            return open_dialog(self._app, InputDialog(title, lambda second: apply_pair((first, second))))

        def ask_first() -> Awaitable[None]:
            return open_dialog(self._app, InputDialog("First option (a leading space belongs to it)", ask_second))

        callbacks: dict[Pair, Callable[[], Any]] = {pair: partial(apply_pair, pair) for pair in pairs}
        if snapshot.lens is not None:
            (first, _), (second, _), *_ = snapshot.lens.top[-1]
            callbacks[first, second] = partial(live.apply_action, conversations.use_top_two)
        choices = [(f'"{a}" against "{b}"', callback) for (a, b), callback in callbacks.items()]
        choices.append(("type two others…", ask_first))
        return ChoiceDialog("Options", choices, lambda callback: callback(), callbacks.get(decision.pair))

    def _create_message_dialog(self) -> Dialog:
        live = self._stage.live
        is_conversation_pane = self._explorer.pane.kind == "conversation"
        if is_conversation_pane and selection.is_segment_view(live.snapshot) and live.snapshot.decision:
            index = get_selected_message(live.snapshot)
            if index is not None:
                conversation = live.snapshot.conversation
                return EditDialog(
                    f"Message {index}: {get_role_name(conversation, index)}",
                    edits.format_editable_text(conversation.messages[index]),
                    lambda text: live.apply_action(edits.edit_message, index, text),
                )
        first = live.snapshot.conversation.messages[0]
        text = first.content if first.role == "system" else ""
        return EditDialog("System prompt", text, self._bind_action(conversations.edit_system_prompt))

    def _create_current_contrast_dialog(self) -> Dialog:
        snapshot = self._stage.live.snapshot
        require_value(snapshot.decision)
        contrast = snapshot.contrast
        title = "Contrast prompts, one a line; none restores the scenario's"
        return self._create_contrast_dialog(title, contrast.prompts if contrast and not contrast.ids else ())

    def _create_branches_dialog(self) -> Dialog:
        live = self._stage.live

        def save_file(path: Path) -> None:
            variant.save_variant(live.snapshot, path, overwrite=True)
            if path.suffix.lower() in variant.DIFF_SUFFIXES:
                caveat = " It leaves out the other edits and interventions."
                self._app.notify(f"Saved {path}.{caveat * variant.has_changes_outside_diff(live.snapshot)}")
                return
            usage = f"--messages {path}, and press {get_key('next_decision')} for its later decisions"
            usage = f"--scenario {path}" if path.suffix.lower() == ".toml" else usage
            self._app.notify(f"Saved. Open it with {usage}.")

        def on_file_name(name: str) -> Awaitable[None] | None:
            return confirm_overwrite(self._app, expand_user(name.strip()), save_file)

        def create_file_dialog() -> Dialog:
            hint = "mine.toml for a scenario, mine.json for a transcript"
            return InputDialog("Save this variant as", on_file_name, placeholder=hint)

        def create_diff_dialog() -> Dialog:
            variant.format_diff(live.snapshot)  # raises if there is no change
            return InputDialog("Save the diff as", on_diff_name, "fix.diff")

        def on_diff_name(name: str) -> Awaitable[None] | None:
            if Path(name.strip()).suffix.lower() not in variant.DIFF_SUFFIXES:
                raise UserError("Give a name that ends in .diff or .patch.")
            return on_file_name(name)

        def on_chosen(choice: int | Callable[[], Dialog]) -> Awaitable[None] | None:
            if callable(choice):
                return open_dialog(self._app, choice())
            live.apply_action(conversations.go_to_branch, choice)
            return None

        choices = [
            *branches.list_branches(live.snapshot),
            ("save the present one as a file…", create_file_dialog),
            ("append this call to a questions file, as a test…", self._create_expected_dialog),
            ("save the changes as a diff of the system prompt and tools…", create_diff_dialog),
        ]
        return ChoiceDialog("Branches and variants", choices, on_chosen, live.snapshot.current.branch)

    def _create_expected_dialog(self) -> Dialog:
        snapshot = self._stage.live.snapshot

        def append_row(row: dict[str, Any], name: str) -> None:
            question_file.append_question_row(row, expand_user(name.strip()))
            self._questions_name, scenario = name.strip(), snapshot.conversation.scenario
            usage = f"check {self._questions_name}" + ", with this --scenario" * (scenario.style == "commands")
            self._app.notify(f"Appended. Run it with: decision-explorer {usage}")

        def on_expected(expected: str) -> Awaitable[None]:
            row = question_file.build_question_row(snapshot, expected)
            return open_dialog(self._app, InputDialog("Append it to", partial(append_row, row), self._questions_name))

        title = 'Expected: name(argument="value"), not name, or an option'
        return InputDialog(title, on_expected, question_file.format_written_calls(snapshot))

    def _create_findings_page(self) -> Dialog:
        source, snapshot, palette = self._stage.source, self._stage.snapshot, self._stage.palette
        if isinstance(get_top_screen(self._app), StudyScreen) and (study := snapshot.study):
            tables = (build_group_table(study), build_unit_table(study))
            summary = report.render_topics(summarize_study(study), palette)
            return Page("Study", Group(summary, *map(report.render_table, tables)))
        note = source.step.note if isinstance(source, Replay) else source.journal.note
        if not (findings := [("Note", note)] * bool(note) + list_findings(snapshot)):
            raise UserError("There are no figures to sum up yet.")
        parts: list[Any] = [
            report.render_topics(((topic, insert_key_hints(text)) for topic, text in findings), palette)
        ]
        if rows := [
            [text, *(map(format_signed, gaps) if gaps else ("no decision", ""))]
            for text, _, gaps in TryoutAnalysis().get_gaps(snapshot)
        ]:
            parts += [Text(), report.render_table([["prompt", "gap", "intervened"], *rows])]
        return Page("Findings", Group(*parts))

    def _create_help_page(self) -> Dialog:
        view = get_top_screen(self._app).pane.view
        return Page("Help", build_help_page(view, self._stage.keymap, self._stage.palette))
