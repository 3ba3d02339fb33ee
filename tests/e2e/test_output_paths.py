"""Output paths: collisions with each other and with inputs."""

import os
from pathlib import Path

import pytest

from explorer.errors import UserError
from explorer.paths import get_sessions_directory, make_private_directory, refuse_path_collisions
from tests.support.drivers import TEXT, run_command


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("directory").mkdir()
    Path("directory-link").symlink_to(".")
    Path("input.csv").write_text("prompt\n")
    Path("symlink.csv").symlink_to("input.csv")
    Path("hardlink.csv").hardlink_to("input.csv")


@pytest.mark.parametrize("alias", ["both", "./both", "directory/../both", "directory-link/both"])
def test_two_outputs_that_name_one_file_are_refused(alias):
    with pytest.raises(UserError, match="--csv and --save both name"):
        refuse_path_collisions({"--csv": Path("both").absolute(), "--save": Path(alias)})


@pytest.mark.parametrize("alias", ["input.csv", "~/input.csv", "symlink.csv", "hardlink.csv"])
def test_an_output_that_names_an_input_is_refused(alias):
    with pytest.raises(UserError, match=r"--csv input\.csv is also an input file"):
        refuse_path_collisions({"--csv": Path("input.csv")}, [None, alias])


def test_distinct_paths_and_bundled_names_are_accepted():
    outputs = {"--csv": Path("calculator"), "--save": Path("directory/calculator"), "--x": None}
    assert refuse_path_collisions(outputs, ["calculator", "input.csv", "input.csv"]) is None


def test_report_refuses_one_file_for_its_session_and_its_vector(capsys):
    flags = ["--save", "both.safetensors", "--save-vector", "./both.safetensors"]
    status, _, stderr = run_command(capsys, "report", "--model", "unused", *flags)
    assert (status, "--save and --save-vector both name" in stderr) == (2, True)


def test_a_session_with_a_non_utf8_name_is_saved_listed_and_exported(tiny_model, capsys):
    name = os.fsdecode(b"caf\xe9")
    session = make_private_directory(get_sessions_directory()) / f"{name}.session"
    assert run_command(capsys, "report", "--model", tiny_model, "--text", TEXT, "--save", session)[0] == 0
    assert "caf" in run_command(capsys, "sessions")[1]
    assert run_command(capsys, "export", name, "--output", f"{name}.json")[0] == 0
    assert TEXT in Path(f"{name}.json").read_text()
