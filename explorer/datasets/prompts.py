"""Read prompts from a table's rows, a file's lines or a log's conversations."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from explorer.agent.expected_calls import is_call_label
from explorer.core.conversation import Conversation
from explorer.core.scenario import Pair, Prompt, Scenario, Tool
from explorer.core.study import PromptSource, normalize_label
from explorer.datasets import bfcl, objects, tables, transcript
from explorer.datasets.calls.source import iter_log_records
from explorer.datasets.columns import LABEL_FIELDS, PROMPT_FIELDS, ColumnMapper
from explorer.datasets.datasets import Entry, read_conversations
from explorer.datasets.label_columns import find_unread_labels, has_labels, wrap_call_labels
from explorer.datasets.logs.conversation import LoggedConversation
from explorer.datasets.logs.parser import parse_requests
from explorer.datasets.logs.shapes import is_log
from explorer.datasets.published import get_alpaca_input, normalize_row
from explorer.datasets.rows import PromptForm, RowReader
from explorer.datasets.scenarios import load_scenario
from explorer.datasets.traces import spans
from explorer.datasets.traces.inspect_log import ARCHIVE_SUFFIX
from explorer.errors import UserError, prefix_errors
from explorer.files import MAX_TEXT_BYTES, EncodingError, iter_json_values, read_bytes, read_text, strip_code_fence
from explorer.paths import decode_file_name, expand_user

MAX_PROMPTS = 10_000
MAX_BAD_ROWS = 1000
MAX_LOG_BYTES = 100 * 2**20

_LIST_SUFFIXES = ("", ".txt", ".text", ".md")
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON_START = re.compile(r'[\s\[]*\{\s*"')
_AS_CHAT_HINT = "--as chat makes them questions."
_SERIALISED_MESSAGES = re.compile(r"""\s*(\[\s*\{\s*["']role|\{\s*["']messages)["']\s*:""")

_ParsedRow = tuple[Prompt, dict[str, Any]]  # with all its cells, by column name


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
    source: PromptSource | None = None
    unread_label_columns: tuple[str, ...] = ()  # unused, though they name options


def get_scenario_prompts(scenario: Scenario, options: Pair | None) -> tuple[Prompt, ...]:
    """Return the scenario's study prompts, or its contrast prompts if it has none."""
    groups = scenario.study or scenario.contrast
    if not groups:
        raise UserError(
            f"The scenario '{scenario.name}' brings no prompts. Give a file of them to `decision-explorer study`."
        )
    return tuple(Prompt(text, scenario, options, group) for group, texts in groups.items() for text in texts)


class PromptFile:
    """A file parsed once. Prompts are built on demand: their form may depend on the model."""

    def __init__(
        self,
        path: Path,
        columns: Sequence[str] = (),
        exact: bool = False,
        encoding: str | None = None,
        *,
        any_step: bool = False,
        tools: tuple[Tool, ...] | None = None,
    ) -> None:
        """Each of `columns` is FIELD=NAME. With `exact`, no space is added or replaced.

        `encoding` is that of a text file, by default UTF-8 or UTF-16. With `any_step`, each logged
        request is a prompt that ends where the request does; otherwise a conversation is one, up to
        its last question. `tools` are for conversations that define none.
        """
        self._any_step, self._tools = any_step, tools
        self._path, self._column_overrides, self._exact = path, columns, exact
        self._name = decode_file_name(path.name)
        self._notes: list[str] = []
        self._logged: list[LoggedConversation] = []
        suffix, score = path.suffix.lower(), ColumnMapper(columns).score_header
        if suffix not in (
            *_LIST_SUFFIXES,
            *_DELIMITED_SUFFIXES,
            *_JSON_SUFFIXES,
            *_SPREADSHEET_SUFFIXES,
            ARCHIVE_SUFFIX,
        ):
            raise UserError(f"{path}: {suffix} files are not read. Save it as .csv, .xlsx, .jsonl or .txt.")
        try:
            content = self._read_content(encoding)
        except EncodingError as error:
            hint = "`check` and `study` also take --encoding, such as cp1252."
            raise UserError(f"{error} {hint}") from error
        try:
            self._rows = list(islice(_limit_invalid_rows(self._parse_content(content, score)), MAX_PROMPTS + 1))
            if len(self._rows) + len(self._logged) > MAX_PROMPTS:
                raise UserError(f"it is over the limit of {MAX_PROMPTS:,} prompts. Split it.")
        except (UserError, RecursionError) as error:
            raise UserError(f"{path}: {error}") from error

    def read_prompts(self, scenario: Scenario, options: Pair | None, form: PromptForm = "auto") -> PromptSet:
        """Build the prompts. Invalid rows are skipped and listed in the result's `source`."""
        columns = ColumnMapper(self._column_overrides)
        reader = RowReader(options, form, self._exact)
        rows: list[_ParsedRow] = []
        skipped = []
        for location, build in self._iter_builders(scenario, columns, reader):
            try:
                rows.append(build())
            except UserError as error:  # exports quote this, so it must not name the directory
                directory = f"{self._path.parent}{os.sep}" * self._path.is_absolute()
                message = str(error).replace(directory, "") if len(directory) > 2 else str(error)
                skipped.append(decode_file_name(f"{location}: {message}"))
        prompts = _normalise_labels([prompt for prompt, _ in rows], columns)
        with prefix_errors(self._path):
            columns.validate_overrides()
            if not prompts:
                raise UserError(skipped[0] if skipped else "it holds no prompts. Write one a line.")
            label_columns = find_unread_labels(rows, columns)

        notes = (*self._notes, *_describe_forms(prompts, self._any_step), *reader.notes)
        source = PromptSource(self._name, columns.used, columns.list_unused(), notes, tuple(skipped))
        return PromptSet(tuple(prompts), source, label_columns)

    def read_raw_prompts(self, scenario: Scenario, options: Pair | None) -> PromptSet:
        reason = "The model has no chat template, so every row is raw text."
        try:
            prompt_set = self.read_prompts(scenario, options, "raw")
        except UserError as error:
            raise UserError(f"{error} {reason}") from error
        assert prompt_set.source is not None
        notes = tuple(reason if _AS_CHAT_HINT in note else note for note in prompt_set.source.notes)
        return replace(prompt_set, source=prompt_set.source.replace_fields(notes=notes))

    def _read_content(self, encoding: str | None) -> bytes | str | Iterator[Entry]:
        """Return a workbook's bytes, a file's text, or the values of an archived or large log."""
        path, suffix = self._path, self._path.suffix.lower()
        if suffix in _SPREADSHEET_SUFFIXES:
            return read_bytes(path)
        size = expand_user(path).stat().st_size if os.path.isfile(expand_user(path)) else 0  # noqa: PTH113
        if suffix == ARCHIVE_SUFFIX or (suffix in _JSON_SUFFIXES and size > MAX_TEXT_BYTES and not encoding):
            if size > MAX_LOG_BYTES:
                raise UserError(f"{path} is over the limit of {MAX_LOG_BYTES >> 20} MB for a log. Split or shorten it.")
            return ((record.line, record.value) for record in iter_log_records(path))
        return strip_code_fence(read_text(path, encoding))

    def _parse_content(
        self, content: bytes | str | Iterator[Entry], score: tables.HeaderScorer
    ) -> Iterator[tables.TableRow]:
        suffix = self._path.suffix.lower()
        if isinstance(content, bytes):
            return tables.read_sheet_rows(content, score, self._notes)
        if not isinstance(content, str):
            return self._parse_json(content, score)
        if content.startswith("{\\rtf"):
            raise UserError("it is rich text (RTF). Save it as plain text.")
        if suffix not in _JSON_SUFFIXES and not _JSON_START.match(content):
            return tables.read_text_rows(content, score, may_be_list=suffix in _LIST_SUFFIXES)
        return self._parse_json(iter_json_values(content), score)

    def _parse_json(self, values: Iterator[Entry], score: tables.HeaderScorer) -> Iterator[tables.TableRow]:
        head = list(islice(values, 2))  # the first may be broken, or hold only the tools
        values, columns = chain(head, values), ColumnMapper(self._column_overrides)
        logs: Iterable[LoggedConversation]
        if any(bfcl.is_bfcl(value) for _, value in head):
            logs = bfcl.read_bfcl(values, self._path)
        elif not any(is_log(value) for _, value in head):
            return tables.read_json_rows(((line, wrap_call_labels(value, columns)) for line, value in values), score)
        elif not self._any_step:
            logs = read_conversations(values, columns)
        else:
            entries = list(values)
            is_labelled = any(has_labels(value, columns) for _, value in entries)
            logs = read_conversations(entries, columns) if is_labelled else parse_requests(entries)
        self._logged = list(islice(logs, MAX_PROMPTS + 1))
        return iter(())

    def _iter_builders(
        self, scenario: Scenario, columns: ColumnMapper, reader: RowReader
    ) -> Iterator[tuple[str, Callable[[], _ParsedRow]]]:
        load_cached = cache(lambda name: load_scenario(name, self._path.parent))
        log_scenario = transcript.adapt_scenario(scenario, self._logged, Path(self._name).stem)

        def build_from_row(row: tables.TableRow) -> _ParsedRow:
            if row.problem:
                raise UserError(row.problem)
            if not columns.is_chosen("prompt") and spans.is_span(span := objects.normalize_fields(row.cells)):
                spans.require_model_call(span)
            extracted = columns.extract_fields(row.cells)
            if not extracted.keys() & PROMPT_FIELDS:
                raise tables.make_header_error(list(row.cells))
            columns.used |= {column: field for field, (column, _) in extracted.items() if column}
            fields = normalize_row(extracted)
            if _SERIALISED_MESSAGES.match(str(fields.get("prompt"))):
                raise UserError("its prompt is a conversation in JSON. Give the file as JSON Lines.")
            is_automatic = "prompt" in fields and not columns.is_chosen("prompt")
            if is_automatic and (alpaca := get_alpaca_input(row.cells, extracted["prompt"][0])):
                column, text = alpaca
                columns.used[column] = "prompt"
                fields["prompt"] = f"{tables.cell_to_text(fields['prompt'])}\n{text}"
            scenario_name = tables.cell_to_text(fields.get("scenario")).strip()
            return reader.build_prompt(fields, load_cached(scenario_name) if scenario_name else scenario), row.cells

        def build_from_log(logged: LoggedConversation) -> _ParsedRow:
            if reader.form == "raw":
                raise UserError("a conversation is not raw text. It needs a chat template.")
            if self._tools is not None:
                logged = replace(logged, tools=logged.tools or self._tools, lacks_tools=False)
            conversation = transcript.to_conversation(replace(logged, failure=""), log_scenario, None)
            if self._any_step and logged.lacks_tools and not conversation.scenario.tools:
                raise UserError("it does not define its tools, so no call could be valid. Give them with --tools FILE.")
            prompt = _cut_at_step(conversation, logged) if self._any_step else transcript.to_prompt(conversation)
            cells = dict(tables.flatten_object(wrap_call_labels(logged.labels, columns)))
            labels = {
                name: cell
                for name, cell in cells.items()
                if name == "options" or isinstance(cell, str | int | float) or columns.get_field(name) == "right"
            }
            extracted = {f: cell for f, cell in columns.extract_fields(labels).items() if f in LABEL_FIELDS}
            columns.used |= {column: field for field, (column, _) in extracted.items()}
            labelled = reader.build_prompt(normalize_row(extracted) | {"prompt": ""}, prompt.scenario)
            return labelled.replace_fields(text=prompt.text, messages=prompt.messages), cells

        for row in self._rows:
            yield row.location, partial(build_from_row, row)
        for number, logged in enumerate(self._logged, 1):
            yield f"conversation {number}", partial(build_from_log, logged)


def _cut_at_step(conversation: Conversation, logged: LoggedConversation) -> Prompt:
    """Return the prompt that ends where the request does, or else with a final tool result.

    A conversation that ends with a reply to no logged request is cut after its last question.
    """
    request = conversation.replace_fields(messages=conversation.messages[: logged.request_length]).mark_tool_results()
    prompt = transcript.to_prompt(request)
    if not request.messages[-1].is_reply:
        return prompt.replace_fields(messages=request.messages)
    if logged.request_length is not None:
        raise UserError("its request ends with an assistant message. Mark that as a prefill, or remove it.")
    return prompt


def _normalise_labels(prompts: list[Prompt], columns: ColumnMapper) -> list[Prompt]:
    """Give each group one spelling. Without a group column, the group stands for `expected`."""
    spellings: dict[str, str] = {}
    has_groups = "group" in columns.used.values()
    return [
        prompt  # in a call, letter case matters
        if is_call_label(prompt.expected or prompt.group) and prompt.expected in ("", prompt.group)
        else prompt.replace_fields(
            group=spellings.setdefault(normalize_label(prompt.group), prompt.group),
            expected=prompt.expected if has_groups or prompt.expected != prompt.group else "",
        )
        for prompt in prompts
    ]


def _limit_invalid_rows(rows: Iterator[tables.TableRow]) -> Iterator[tables.TableRow]:
    invalid_count = 0
    for row in rows:
        invalid_count += bool(row.problem)
        if invalid_count > MAX_BAD_ROWS:
            raise UserError(f"over {MAX_BAD_ROWS:,} rows are bad, as {row.location}: {row.problem}")
        yield row


def _describe_forms(prompts: list[Prompt], any_step: bool) -> Iterator[str]:
    if raw_count := sum(prompt.scenario.style == "raw" for prompt in prompts):
        yield f"Raw text, with no chat template: {raw_count:,}; {_AS_CHAT_HINT}"
    if logged_count := sum(bool(prompt.messages) for prompt in prompts):
        yield f"Conversations{'' if any_step else ', each cut after its last question'}: {logged_count:,}."
    if question_count := len(prompts) - raw_count - logged_count:
        yield f"Questions for the scenario: {question_count:,}; --as raw takes them as raw text."
