"""A check fails if a row or a label goes untested, and a study judges by the right column."""

import csv
import json
import os
from pathlib import Path

import pytest

from explorer.api.model import Model
from explorer.controller import jobs
from explorer.core.checks import UNSET_SCENARIO, RemovedSegment, ReplyOutcome, Variant
from explorer.core.scenario import Prompt, Scenario
from explorer.core.targets import parse_target
from explorer.datasets.prompts import PromptFile
from explorer.engine.in_process_client import InProcessClient
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.verdicts import evaluate_check
from explorer.workspace import checks
from tests.support import tiny
from tests.support.drivers import run_command, run_json_command
from tests.support.files import write_file
from tests.support.manual_client import AutosavingClient

INPUTS = Path(__file__).parents[1] / "data" / "inputs"
YES_NO = INPUTS / "yes-no.toml"
ONE_VARIANT = ("--model", tiny.SMALL, "--scenario", YES_NO)
TWO_VARIANTS = (*ONE_VARIANT, "--scenario", YES_NO)
VARIANT = Variant("", Scenario(options=("Yes", "No")), ())


def run_check(capsys, *arguments):
    status, stdout, stderr = run_command(capsys, "check", *arguments, "--json")
    assert status in (0, 1), stderr
    return status, json.loads(stdout)["untested"]


@pytest.mark.parametrize("variants", [ONE_VARIANT, TWO_VARIANTS], ids=["one", "two"])
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ((INPUTS / "unquoted-comma.csv").read_text(), "line 3: it has more cells"),
        ((INPUTS / "unread-labels.csv").read_text(), "column `expected_option` names options"),
        ("prompt,group\nIs snow black?,No\nIs snow white?,Maybe", "group 'Maybe' names no option"),
        ("prompt,group\nIs snow white?,Yse", "group 'Yse' names no option"),
        (f"prompt\n{'word ' * 9000}\nIs snow black?", "more than the model's context"),
    ],
    ids=["extra cell", "unread column", "unknown group", "misspelt group", "too long"],
)
def test_an_untested_row_or_label_fails(capsys, tmp_path, content, reason, variants):
    status, untested = run_check(capsys, write_file(tmp_path, "a.csv", content), *variants)
    assert status == 1
    assert reason in untested[0]["reason"]


def test_unlabelled_questions_pass_only_in_a_comparison(capsys, tmp_path):
    path = write_file(tmp_path, "a.csv", "prompt,category,output\nIs snow black?,easy,Yes")
    assert run_check(capsys, path, *TWO_VARIANTS, "--column", "right=") == (0, [])
    status, (untested,) = run_check(capsys, path, *ONE_VARIANT, "--column", "right=")
    assert (status, untested["prompt"]) == (1, "Is snow black?")


def test_a_fully_tested_file_passes(capsys, tmp_path):
    path = write_file(tmp_path, "a.csv", "prompt,category,expected,old\nIs snow black?,easy,No,Yes")
    assert run_check(capsys, path, *ONE_VARIANT) == (0, [])


def test_an_unknown_label_is_refused_where_the_group_is_blank(capsys, tmp_path):
    path = write_file(tmp_path, "a.csv", "prompt,group,expected\nOne,easy,No\nTwo,,Maybe")
    status, _, stderr = run_command(capsys, "check", path, *TWO_VARIANTS)
    assert status == 2 and "'Maybe' is expected" in stderr


def test_variants_that_write_no_option_compare_nothing():
    check = CheckQuery((VARIANT, VARIANT), (Prompt("Hello", UNSET_SCENARIO),))
    verdict = evaluate_check(check, (((ReplyOutcome(),),),) * 2)
    assert not verdict.passes and "no variant writes an option" in verdict.untested[0]


def test_results_and_exports_list_a_skipped_row(capsys, tmp_path):
    table, session = tmp_path / "out.csv", tmp_path / "out.session"
    arguments = (INPUTS / "unquoted-comma.csv", *ONE_VARIANT, "--csv", table, "--save", session)
    status, stdout, _ = run_command(capsys, "check", *arguments)
    assert status == 1 and "Untested" in stdout and "line 3" in stdout
    tested, skipped = csv.DictReader(table.read_text().splitlines())
    assert (tested["untested"], skipped["untested"][:6]) == ("", "line 3")
    for name in ("export.json", "export.html", "export.csv"):
        assert run_command(capsys, "export", session, "-o", tmp_path / name)[0] == 0
        assert "line 3: it has more cells" in (tmp_path / name).read_text()
    assert run_command(capsys, "verify", session)[0] == 0


def test_the_api_and_the_app_keep_a_skipped_row(get_engine):
    path = INPUTS / "unquoted-comma.csv"
    result = Model(InProcessClient(get_engine(tiny.SMALL))).check(path, scenario=YES_NO)
    assert not result.passes and result.untested[0]["reason"].startswith("line 3")
    explorer = AutosavingClient.from_arguments(get_engine(tiny.SMALL), scenario=str(YES_NO), prompt="Is snow black?")
    explorer.apply_action(jobs.start_check, checks.read_questions(explorer.run_until_idle(), PromptFile(path)))
    repeated_check = checks.build_check(explorer.run_until_idle())
    assert repeated_check.skipped == (result.untested[0]["reason"],)


def test_only_blame_may_be_unfinished():
    replies, questions = ((ReplyOutcome(),),), (Prompt("Hello", UNSET_SCENARIO),)
    removal = VARIANT.replace_fields(removed=RemovedSegment("sentence", parse_target("@1"), "Hello"))
    for variant, expected in [(VARIANT, [2]), (removal, [1, 2])]:
        check = CheckQuery((VARIANT, variant), questions)
        assert [count for count in range(4) if check.is_valid_result((replies,) * count, None)] == expected


def test_a_study_judges_by_the_group_if_the_answer_names_no_option(capsys):
    data = run_json_command(capsys, "study", INPUTS / "answer-column.csv", "--model", tiny.SMALL)
    assert [row["status"] for row in data["prompts"]] == ["wrong", "wrong"]


def test_a_study_refuses_a_misspelt_group(capsys, tmp_path):
    path = write_file(tmp_path, "a.csv", "prompt,group\nOne,ANSWER\nTwo,CALCULAET")
    status, _, stderr = run_command(capsys, "study", path)
    assert status == 2 and "CALCULAET" in stderr


def test_outputs_may_not_replace_each_other_or_an_input(capsys, tmp_path):
    scenario, both = write_file(tmp_path, "a.toml", YES_NO.read_text()), tmp_path / "both"
    questions = write_file(tmp_path, "a.csv", "prompt\nHello")
    for outputs, message in [
        (("--csv", both, "--save", both), "--csv and --save both name"),
        (("--csv", questions, "--force"), "also an input file"),
        (("--csv", scenario, "--force"), "also an input file"),
    ]:
        status, _, stderr = run_command(capsys, "check", questions, "--scenario", scenario, *outputs)
        assert status == 2 and message in stderr
    assert not both.exists()


@pytest.mark.parametrize("name", ["check", "study"])
def test_file_names_need_not_be_utf8(capsys, tmp_path, name):
    directory = tmp_path / os.fsdecode(b"d\xe9")
    stem = os.fsdecode(b"caf\xe9")
    questions = write_file(directory, f"{stem}.csv", "prompt,expected\nIs snow black?,No")
    scenario = write_file(directory, f"{stem}.toml", YES_NO.read_text())
    session = directory / f"{stem}.session"
    arguments = [questions, "--model", tiny.SMALL, "--scenario", scenario, "--save", session]
    if name == "check":
        other_scenario = write_file(tmp_path, scenario.name, YES_NO.read_text())
        arguments += ["--scenario", other_scenario, "--csv", directory / f"{stem}.out"]
    assert "caf\\\\xe9" in json.dumps(run_json_command(capsys, name, *arguments))
    assert run_command(capsys, "export", session, "-o", tmp_path / "out.json")[0] == 0
    assert str(tmp_path) not in (tmp_path / "out.json").read_text()
