"""Encodings, data sets, trace exports and workbooks: no row is misread, merged or lost."""

import json
import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest

from explorer.datasets.prompts import PromptFile
from explorer.datasets.scenarios import load_scenario
from explorer.errors import UserError
from tests.support.files import write_file

INPUTS = Path(__file__).parents[1] / "data" / "inputs"
CALCULATOR = load_scenario("calculator")
FIRST_TURNS = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "1"}]
ALL_TURNS = [*FIRST_TURNS, {"role": "user", "content": "Two"}]


def read_prompts(path, **options):
    return PromptFile(path, **options).read_prompts(CALCULATOR, None)


def write_jsonl(directory, rows):
    return write_file(directory, "rows.jsonl", "\n".join(map(json.dumps, rows)))


def write_workbook(directory, *sheets):
    """Each of `sheets` maps cell references to values."""
    book = openpyxl.Workbook()
    for cells in sheets:
        sheet = book.create_sheet()
        for reference, value in cells.items():
            sheet[reference] = value
    book.save(directory / "a.xlsx")
    return directory / "a.xlsx"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Who wrote “Emma” for 5 €?"),
        ("cp1251", "Где мой заказ?"),
        ("cp1250", "Proszę o zwrot"),
        ("mac_roman", "Is there a café?"),
        ("cp850", "Is there a café?"),
        ("shift_jis", "注文はどこですか"),
    ],
)
def test_a_code_page_is_refused_unless_it_is_named(tmp_path, encoding, text):
    path = write_file(tmp_path, "a.csv", f"prompt\r\nHello\r\n{text}\r\n", encoding)
    with pytest.raises(UserError, match=r"line 3 is not valid UTF-8.*Windows-1251.*--encoding"):
        read_prompts(path)
    assert read_prompts(path, encoding=encoding).prompts[1].text == text


def test_mixed_encodings_are_refused_at_the_first_invalid_byte():
    with pytest.raises(UserError, match=r"line 3 is not valid UTF-8: .* 0xB0 after 'Is 40'"):
        read_prompts(INPUTS / "mixed-encoding.csv")


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(UserError, match="is not a text encoding"):
        read_prompts(INPUTS / "unread-labels.csv", encoding=encoding)


def test_rows_with_a_common_prefix_keep_their_own_labels():
    assert [(p.text, p.group) for p in read_prompts(INPUTS / "merged-rows.jsonl").prompts] == [
        ("What is 12 + 7?", "CALCULATE"),
        ("Who wrote Emma?", "ANSWER"),
    ]


@pytest.mark.parametrize("container", ["lines", "array", "data"])
@pytest.mark.parametrize(
    ("make_row", "label"),
    [
        (lambda turns: {"messages": turns}, ""),
        (lambda turns: turns, ""),
        (lambda turns: {"model": "m", "messages": turns, "Expected": "ANSWER"}, "ANSWER"),
        (lambda turns: {"request": {"messages": turns}, "label": "ANSWER"}, "ANSWER"),
    ],
    ids=["no label", "bare list", "request", "envelope"],
)
def test_rows_of_a_data_set_are_never_merged(tmp_path, make_row, label, container):
    rows = [make_row(turns) for turns in (FIRST_TURNS, ALL_TURNS, ALL_TURNS)]
    values = {"lines": rows, "array": [rows], "data": [{"data": rows}]}[container]
    prompts = read_prompts(write_jsonl(tmp_path, values)).prompts
    assert [(p.text, p.group) for p in prompts] == [("One", label), ("Two", label), ("Two", label)]


def test_an_api_log_without_labels_is_one_conversation(tmp_path):
    requests = [{"model": "m", "messages": turns} for turns in (FIRST_TURNS[:1], ALL_TURNS)]
    assert [p.text for p in read_prompts(write_jsonl(tmp_path, requests)).prompts] == ["Two"]


def test_an_alpaca_row_keeps_its_input(tmp_path):
    rows = [
        {"instruction": "Add these.", "input": "2, 3", "output": "5"},
        {"instruction": "Name a fruit.", "input": "", "output": "Pear"},
        {"instruction": "And another?", "input": "", "history": [["Name a fruit.", "Pear"]]},
    ]
    path = write_jsonl(tmp_path, rows)
    prompt_set = read_prompts(path)
    assert [p.text for p in prompt_set.prompts] == ["Add these.\n2, 3", "Name a fruit."]
    assert prompt_set.source.skipped[0].startswith("line 3: its `history` is part of the prompt")
    prompts = read_prompts(path, columns=["prompt=instruction"]).prompts
    assert [p.text for p in prompts] == [row["instruction"] for row in rows]


GENERATION = {"traceId": "t", "type": "GENERATION", "input": ALL_TURNS}
TOOL_SPAN = {"traceId": "t", "type": "TOOL", "input": "12 + 7", "output": "19"}


@pytest.mark.parametrize(
    "values",
    [
        [GENERATION, TOOL_SPAN],
        [TOOL_SPAN, GENERATION],
        [[TOOL_SPAN | {"type": "SPAN"}, GENERATION]],
        [{"data": [GENERATION | {"model": "m"}, TOOL_SPAN], "meta": {"page": 1}}],
        [TOOL_SPAN | {"type": "SPAN", "input": {"query": "12 + 7"}}, GENERATION],
        [{"run_type": "tool", "inputs": "12 + 7"}, GENERATION],
    ],
    ids=range(6),
)
def test_a_tool_span_is_skipped_and_a_model_call_is_read(tmp_path, values):
    prompt_set = read_prompts(write_jsonl(tmp_path, values))
    (fault,) = prompt_set.source.skipped
    assert [p.text for p in prompt_set.prompts] == ["Two"] and "trace export" in fault


def test_a_tool_span_in_a_table_is_no_question(tmp_path):
    with pytest.raises(UserError, match="trace export"):
        read_prompts(write_file(tmp_path, "a.csv", "traceId,type,input\nt,TOOL,12 + 7"))


def test_a_trace_export_of_generations_is_read_from_json_only(tmp_path):
    assert read_prompts(write_jsonl(tmp_path, [GENERATION])).prompts[0].text == "Two"
    cell = json.dumps(ALL_TURNS).replace('"', '""')
    with pytest.raises(UserError, match="a conversation in JSON"):
        read_prompts(write_file(tmp_path, "a.csv", f'traceId,type,input\nt,GENERATION,"{cell}"'))


def test_a_label_column_that_another_shadows_is_refused(tmp_path):
    path = write_file(tmp_path, "a.csv", "prompt,answer,label\nWhat is 2 + 2?,4,CALCULATE")
    with pytest.raises(UserError, match="--column right=label"):
        read_prompts(path)
    assert read_prompts(path, columns=["right=label"]).prompts[0].group == "CALCULATE"


@pytest.mark.parametrize(
    ("labels", "column"), [({"metadata": {"tool": "calculator"}}, "metadata.tool"), ({"ideal": ["ANSWER"]}, "ideal")]
)
def test_nested_labels_of_a_conversation_are_reported(tmp_path, labels, column):
    path = write_jsonl(tmp_path, [{"messages": ALL_TURNS} | labels])
    assert read_prompts(path).unread_label_columns == (column,)


def test_a_file_name_need_not_be_utf8(tmp_path):
    path = write_file(tmp_path, os.fsdecode(b"caf\xe9.csv"), "prompt\nHello")
    assert read_prompts(path).source.file == "caf\\xe9.csv"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
@pytest.mark.parametrize("reference", ["XFD400", "XFD5000", "XFD1048576"])
def test_a_stray_cell_is_refused_before_the_sheet_is_allocated(tmp_path, reference):
    path = write_workbook(tmp_path, {"A1": "prompt", "A2": "Hello", reference: "x"})
    script = (
        "import pathlib, resource, sys\n"
        "from explorer.datasets.prompts import PromptFile\n"
        "try: PromptFile(pathlib.Path(sys.argv[1]))\n"
        f"finally: print(resource.getrusage({resource.RUSAGE_CHILDREN}).ru_maxrss)"
    )
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=False)
    assert "over the limit of 5,000,000 cells" in process.stderr
    assert int(process.stdout) < 300_000  # KiB


def test_later_sheets_with_prompts_are_listed_as_skipped(tmp_path):
    table = {"A1": "prompt", "B1": "expected", "A2": "Hello", "B2": "#N/A"}
    prompt_set = read_prompts(write_workbook(tmp_path, table, table, {"A1": 1, "XFD5000": 1}))
    assert [(p.text, p.group) for p in prompt_set.prompts] == [("Hello", "#N/A")]
    locations = [fault.partition(":")[0] for fault in prompt_set.source.skipped]
    assert locations == ["sheet 'Sheet2'", "visible sheet 4"]


def test_an_opendocument_spreadsheet_is_read(tmp_path):
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text", "manifest")
    )
    rows = "".join(
        '<table:table-row><table:table-cell office:value-type="string">'
        f"<text:p>{text}</text:p></table:table-cell></table:table-row>"
        for text in ("prompt", "Hello")
    )
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", f"<manifest:manifest {namespaces}/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="Sheet">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert [p.text for p in read_prompts(tmp_path / "a.ods").prompts] == ["Hello"]
