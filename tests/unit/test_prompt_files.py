"""Prompt tables, as people, spreadsheets and research sets have them."""

import csv
import io
import json

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer.core.scenario import RAW_TEXT, Prompt
from explorer.datasets.prompts import PromptFile
from explorer.datasets.scenarios import load_scenario
from explorer.errors import UserError
from tests.support.files import to_windows_text, write_file

CALCULATOR = load_scenario("calculator")
ROWS = [("Who wrote “Emma”, in Zürich?", "ANSWER"), ("What is 5 € + 3 €?", "CALCULATE")]
CLEAN = tuple(Prompt(text, CALCULATOR, None, group) for text, group in ROWS)


@pytest.fixture
def read_prompts(tmp_path):
    def read_prompts(name, text, encoding="utf-8", columns=(), options=None, form="auto", exact=False):
        file = PromptFile(write_file(tmp_path, name, text, encoding), columns, exact)
        return file.read_prompts(CALCULATOR, options, form)

    return read_prompts


def format_table(header, row, rows=ROWS):
    return "\n".join([header, *(row.format(*cells) for cells in rows)]) + "\n"


def format_delimited(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def read_workbook(path, *sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return PromptFile(path).read_prompts(CALCULATOR, None)


CSV, TSV = format_table("prompt,group", '"{}",{}'), format_table("prompt\tgroup", "{}\t{}")
OBJECTS = [{"prompt": text, "group": group} for text, group in ROWS]
FORMS = [
    ("a.CSV", to_windows_text(CSV), "utf-8"),
    ("a.csv", CSV.replace("\n", "\r\n"), "utf-16-le"),
    ("a.txt", TSV.replace("\n", "\r\n"), "utf-16"),
    ("a.txt", TSV.replace("\n", "\r"), "utf-8"),
    ("a.txt", CSV, "utf-8"),
    *(
        ("a.csv", text, "utf-8")
        for text in [
            f"```csv\n{CSV}```\n",
            f"sep=,\n{CSV}",
            format_table("My prompts;\n;\nPrompt; GROUP", "{};{}\n;"),
            format_table("prompt, group", '"{}", "{}"'),
            format_table("prompt,group", ' "{}" , "{}" '),
            CSV.replace("Who wrote", "Who\xa0wrote"),
            format_table("Question,Label", '"{}",{}'),
            format_table("input,expected", '"{}",{}'),
            format_table("sentence,category,,", '"{}",{},,'),
        ]
    ),
    ("a.ndjson", "// mine\n" + "\n\n".join(map(json.dumps, OBJECTS)), "utf-8"),
    *(
        ("a.json", json.dumps(value, indent=1), "utf-8")
        for value in [
            OBJECTS,
            {"version": 1, "data": OBJECTS},
            {"prompts": OBJECTS},
            [["prompt", "group"], *ROWS],
            {key: [row[key] for row in OBJECTS] for key in OBJECTS[0]},
            {key: dict(enumerate(row[key] for row in OBJECTS)) for key in OBJECTS[0]},
        ]
    ),
]


@pytest.mark.parametrize(("name", "text", "encoding"), FORMS, ids=range(len(FORMS)))
def test_other_forms_read_as_the_clean_one(read_prompts, name, text, encoding):
    prompts = read_prompts(name, text, encoding)
    assert (prompts.prompts, prompts.source.skipped) == (CLEAN, ())


CELLS = st.text("ab é€“\"',;|\n", min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, st.sampled_from(["x", "y, z"])), min_size=1, max_size=4))
def test_the_same_table_in_each_format_gives_the_same_prompts(read_prompts, tmp_path, rows):
    grid = [("prompt", "group"), *rows]
    objects = [dict(zip(grid[0], row, strict=True)) for row in rows]
    prompts = [
        read_prompts("a.csv", format_delimited(grid, ",")),
        read_prompts("a.csv", format_delimited(grid, ";"), "utf-8-sig"),
        read_prompts("a.txt", format_delimited(grid, "\t"), "utf-16"),
        read_prompts("a.json", json.dumps(objects)),
        read_prompts("a.jsonl", "\n".join(map(json.dumps, objects))),
        read_workbook(tmp_path / "a.xlsx", grid),
    ]
    assert [[(p.text, p.group) for p in item.prompts] for item in prompts] == [rows] * len(prompts)


def test_a_workbook_gives_its_first_table_and_whole_numbers(tmp_path):
    rows = [["Years"], [], [None, "text", "right", "wrong"], [None, "1832 to 18", 60, 20.0]]
    prompts = read_workbook(tmp_path / "a.xlsx", [["Read me"]], rows)
    assert prompts.prompts == (Prompt("1832 to 18", RAW_TEXT, ("60", "20"), expected="60"),)
    assert "only 'Sheet2' is read" in prompts.source.notes[0]


def test_a_merged_label_and_other_spellings_make_one_group(read_prompts, tmp_path):
    book = openpyxl.Workbook()
    for row in [("prompt", "group"), ("One", "Yes"), ("Two",), ("Three", "yes."), ("Four", "Ｙes")]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "a.xlsx")
    prompts = PromptFile(tmp_path / "a.xlsx").read_prompts(CALCULATOR, None)
    assert [prompt.group for prompt in prompts.prompts] == ["Yes"] * 4


def test_a_list_has_a_question_a_line(read_prompts):
    prompts = read_prompts("a.txt", to_windows_text('Café? \n\nTwo; "three"\ntext\nSort: a, input'))
    assert [p.text for p in prompts.prompts] == ["Café?", 'Two; "three"', "text", "Sort: a, input"]
    assert [p.text for p in read_prompts("a.csv", "Question\nOne, two").prompts] == ["One, two"]


def test_stray_quotes_in_a_tsv_keep_one_row_a_line(read_prompts):
    texts = ['"Emma" is by?', '"Open', "Plain", 'A 5 ft 3"', '"Never closed']
    prompts = read_prompts("a.tsv", format_table("prompt\tgroup", "{}\tx", [(text,) for text in texts]))
    assert [p.text for p in prompts.prompts] == texts


def test_columns_are_reported_and_can_be_mapped(read_prompts):
    text = format_table("id,Frage,question,Art", '1,"{}",old,{}')
    source = read_prompts("a.csv", text).source
    assert (source.used, source.unused) == ({"question": "prompt"}, ("id", "Frage", "Art"))
    prompts = read_prompts("a.csv", text, columns=["prompt=frage", "group=Art"])
    assert (prompts.prompts, prompts.source.unused) == (CLEAN, ("id", "question"))
    with pytest.raises(UserError, match="names 'kind', but the columns are: id, Frage"):
        read_prompts("a.csv", text, columns=["group=kind"])
    (both,) = read_prompts("a.csv", "input,category,expected\nHi,easy,ANSWER").prompts
    assert (both.group, both.expected) == ("easy", "ANSWER")


def test_a_flag_chooses_raw_text_or_chat(read_prompts):
    text = "text,options\nIs it,Yes | No"
    raw, chat = read_prompts("a.csv", text), read_prompts("a.csv", text, form="chat")
    assert raw.prompts == (Prompt("Is it", RAW_TEXT, (" Yes", " No")),)
    assert chat.prompts == (Prompt("Is it", CALCULATOR, ("Yes", "No")),)
    assert "Raw text" in raw.source.notes[0] and "Questions" in chat.source.notes[0]
    assert read_prompts("a.csv", text.replace("text", "prompt"), form="raw").prompts == raw.prompts
    assert read_prompts("a.csv", text, exact=True).prompts[0].options == ("Yes", "No")


def test_rows_bring_their_own_options_and_scenario(read_prompts, tmp_path):
    write_file(tmp_path, "other.toml", 'system = "Be brief."\noptions = ["A", "B"]')
    raw, other = read_prompts("a.csv", "text,prompt,options,scenario\n1 2,, 3| 4,\n,Hi,,other.toml").prompts
    assert (raw.scenario.style, raw.options) == ("raw", (" 3", " 4"))
    assert other.scenario.system == "Be brief."


OWLS = Prompt("The owls", RAW_TEXT, (" are", " is"), expected="are")
PAIRED = OWLS.replace_fields(contrast=("The owl",))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"clean_prefix": "The owls", "patch_prefix": "The owl"} | {"clean_answer": " are", "patch_answer": " is"},
            PAIRED,
        ),
        ({"clean": "The owls", "corrupted": "The owl", "correct": "are", "wrong": "is"}, PAIRED),
        ({"sentence_good": "The owls are here.", "sentence_bad": "The owls is here."}, OWLS),
        (
            {"two_prefix_prefix_good": "The owls", "two_prefix_prefix_bad": "The owl"} | {"two_prefix_word": "are"},
            PAIRED.replace_fields(options=(" are", "*")),
        ),
        ({"prompt": "The owls", "target_true": " are", "target_false": " is"}, OWLS),
        (
            {
                "requested_rewrite": {"prompt": "The {}", "subject": "owls"}
                | {"target_true": {"str": "are"}, "target_new": {"str": "is"}}
            },
            OWLS,
        ),
        (
            {"prompt": "The owls", "choices": ["are", "is"], "answerKey": 0}
            | {"s2_io_flip_counterfactual": {"prompt": "The owl", "answerKey": 1}},
            PAIRED,
        ),
        (
            {"prompt": "The owls", "choices": {"label": ["am", "is", "are"]}, "answerKey": 2}
            | {"answerPosition_counterfactual": {"prompt": "The owl", "answerKey": 1}},
            PAIRED,
        ),
    ],
    ids=range(8),
)
def test_published_shapes(read_prompts, row, expected):
    assert read_prompts("a.jsonl", json.dumps(row)).prompts == (expected,)


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("a.csv", "prompt,group\nHi,a\nOne, two,b\nHo,a", "line 3: it has more cells"),
        ("a.csv", "prompt,options\nHi,\nOne,A|A\nHo,", "line 3: Both options"),
        ("a.csv", "prompt,group\nHi,a\n,a\nHo,a", "line 3: give either"),
        ("a.jsonl", '{"prompt": "Hi"}\n{"prompt": \n{"prompt": "Ho"}', "line 2: it is not valid"),
        ("a.json", '["Hi", {"prompt": [1]}, "Ho"]', "row 2: [1] stands"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_named_and_left_out(read_prompts, name, text, fault):
    prompts = read_prompts(name, text)
    assert [prompt.text for prompt in prompts.prompts] == ["Hi", "Ho"]
    assert [item[: len(fault)] for item in prompts.source.skipped] == [fault]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "Frage,Art\nHi,a", "the first row has: Frage, Art"),
        ("a.txt", "Hi\ta\nHo\tb", "no header row"),
        ("a.jsonl", '{"frage": "Hi"}', "--column prompt=NAME"),
        ("a.csv", "prompt,prompt\nHi,Ho", "two `prompt` columns"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": ', "line 3 is not valid JSON"),
        ("a.yaml", "- Hi", r"\.yaml files are not read"),
        ("a.rtf", "{\\rtf1 Hi}", r"\.rtf files are not read"),
        ("a.xlsx", "Hi", "cannot be read as a spreadsheet"),
        ("a.txt", "\n\n", "holds no prompts"),
        ("a.txt", "Hi\n" * 10_001, "limit of 10,000"),
    ],
    ids=range(10),
)
def test_faulty_files_name_the_cause(read_prompts, name, text, cause):
    with pytest.raises(UserError, match=cause):
        read_prompts(name, text)
