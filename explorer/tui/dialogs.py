"""Modal dialogs. Each delivers its value before the next key is read."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Input, Label, OptionList, Static, TextArea

from explorer.errors import UserError
from explorer.formatting import escape_lines, escape_text
from explorer.keys import insert_key_hints

SubmitCallback = Callable[[Any], Awaitable[None] | None]


class Dialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "close", priority=True)]
    hint = "enter accepts · esc cancels"

    def __init__(self, title: str, body: Widget, on_submit: SubmitCallback = lambda _: None) -> None:
        super().__init__()
        self._caption, self.body, self._on_submit = title, body, on_submit

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title, box.border_subtitle = (Content(escape_text(self._caption)), Content(self.hint))
            yield from self.compose_body()
            yield Label(id="fault")

    def compose_body(self) -> ComposeResult:
        yield self.body

    def on_mount(self) -> None:
        self.set_focus(self.body)

    def action_close(self) -> None:
        if self.is_active:
            self.dismiss()

    @property
    def draft(self) -> str:
        """The unsubmitted text that closing the dialog would discard."""
        return ""

    def show_error(self, text: str) -> None:
        self.query_one("#fault", Label).update(Content(escape_text(insert_key_hints(text))))
        self.add_class("faulty")

    async def submit_value(self, value: Any) -> None:
        """Pass `value` to the callback and close the dialog.

        On `UserError` the dialog stays open with its input, and shows the message.
        """
        if not self.is_active:
            return
        try:
            follow_up = self._on_submit(value)
        except UserError as error:
            self.show_error(str(error))
            return
        self.dismiss()
        if follow_up is not None:
            await follow_up


class _EscapeMap(dict[str, str]):
    """Maps the visible escapes that a field shows back to the characters for the model."""

    def escape_text(self, text: str) -> str:
        self.update(
            {
                escape_text(character): character
                for character in set(text) - {"\n"}
                if escape_text(character) != character
            }
        )
        return escape_lines(text)

    def unescape_text(self, text: str) -> str:
        for escape, character in self.items():
            text = text.replace(escape, character)
        return text


class _SingleLineInput(Input):
    escapes: _EscapeMap

    @property
    def text(self) -> str:
        return self.value

    def _on_paste(self, event: events.Paste) -> None:
        """Paste all lines, escaped. Textual would keep only the first, unescaped."""
        event.prevent_default().stop()
        self.replace(self.escapes.escape_text(" ".join(event.text.splitlines())), *self.selection)


class _MultilineInput(TextArea):
    escapes: _EscapeMap

    async def _on_paste(self, event: events.Paste) -> None:
        event.prevent_default().stop()
        text = self.escapes.escape_text(re.sub("\r\n?", "\n", event.text))
        self.move_cursor(self.replace(text, *self.selection).end_location)


class _TextDialog(Dialog):
    """A dialog with one text field, which shows unprintable characters as escapes."""

    def __init__(
        self,
        title: str,
        create_field: Callable[[str], _SingleLineInput | _MultilineInput],
        text: str,
        on_submit: SubmitCallback,
    ) -> None:
        self._original, escapes = text, _EscapeMap()
        self._field = create_field(escapes.escape_text(text))
        self._field.escapes = escapes
        self._field.cursor_blink = False  # an idle screen sends nothing
        super().__init__(title, self._field, on_submit)

    @property
    def value(self) -> str:
        return self._field.escapes.unescape_text(self._field.text)

    @property
    def draft(self) -> str:
        return "" if self.value == self._original else self.value


class InputDialog(_TextDialog):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", priority=True)]

    def __init__(
        self,
        title: str,
        on_submit: SubmitCallback,
        value: str = "",
        placeholder: str = "",
        *,
        may_be_empty: bool = False,
    ) -> None:
        self._may_be_empty = may_be_empty
        create_field = partial(_SingleLineInput, placeholder=placeholder, compact=True)
        super().__init__(title, create_field, value, on_submit)

    async def action_submit(self) -> None:
        # Over SSH, keys come in bursts: let the field take its own first.
        input_processed = asyncio.Event()
        if self.body.call_later(input_processed.set):
            await input_processed.wait()
        if self._may_be_empty or self._field.text.strip():
            await self.submit_value(self.value)


class EditDialog(_TextDialog):
    hint = "tab, then enter accepts · esc cancels"

    def __init__(self, title: str, text: str, on_submit: SubmitCallback, *, selected: bool = False) -> None:
        super().__init__(title, partial(_MultilineInput, compact=True), text, on_submit)
        if selected:
            self._field.select_all()

    def compose_body(self) -> ComposeResult:
        yield self.body
        yield Button("Apply", compact=True)

    async def on_button_pressed(self) -> None:
        if self.value == self._original:
            self.action_close()
        else:
            await self.submit_value(self.value)


class ChoiceDialog(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", priority=True),
        Binding("j,down", "move(1)", priority=True),
        Binding("k,up", "move(-1)", priority=True),
        *(Binding(str(n), f"choose({n - 1})", priority=True) for n in range(1, 10)),
    ]
    hint = "enter or a digit chooses · esc cancels"

    def __init__(
        self, title: str, choices: Sequence[tuple[str, Any]], on_submit: SubmitCallback, current: Any = None
    ) -> None:
        self._values = [value for _, value in choices]
        labels = (f"{n if n < 10 else ' '} {escape_text(label)}" for n, (label, _) in enumerate(choices, 1))
        self._list = OptionList(*map(Text, labels), compact=True)
        self._list.highlighted = self._values.index(current) if current in self._values else 0
        super().__init__(title, self._list, on_submit)

    def action_move(self, offset: int) -> None:
        self._list.highlighted = ((self._list.highlighted or 0) + offset) % len(self._values)

    async def action_choose(self, index: int | None = None) -> None:
        index = self._list.highlighted if index is None else index
        if index is not None and index < len(self._values):
            await self.submit_value(self._values[index])

    async def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        await self.action_choose(event.option_index)


class ConfirmDialog(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "yes", priority=True), Binding("n", "close", priority=True)]
    hint = "y yes · n no"

    def __init__(self, title: str, question: str, on_confirm: Callable[[], None]) -> None:
        super().__init__(title, Static(Content(escape_text(question))), lambda _: on_confirm())

    async def action_yes(self) -> None:
        await self.submit_value(None)


class Page(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,enter,question_mark,equals_sign", "close", priority=True),
        Binding("j", "scroll(1)"),
        Binding("k", "scroll(-1)"),
    ]
    hint = "j k scroll · esc closes"

    def __init__(self, title: str, content: RenderableType) -> None:
        super().__init__(title, VerticalScroll(Static(content)))

    def action_scroll(self, offset: int) -> None:
        self.body.scroll_relative(y=offset, animate=False)


async def open_dialog(app: App[Any], dialog: Dialog) -> None:
    """Open `dialog` when awaited, so that a submit callback can return it as the next one."""
    await app.push_screen(dialog)


def confirm_overwrite(app: App[Any], path: Path, save: Callable[[Path], None]) -> Awaitable[None] | None:
    """Call `save(path)`, after a confirmation if `path` exists."""
    if not os.path.lexists(path):
        save(path)
        return None
    return open_dialog(app, ConfirmDialog("Overwrite?", f"{path} exists. Replace it?", partial(save, path)))
