"""Text files, scenarios and settings, as users really save them."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from explorer import files, paths
from explorer.config import get_config_path, load_config, save_theme
from explorer.datasets import scenarios
from explorer.datasets.scenarios import load_scenario
from explorer.errors import UserError
from explorer.tui.keymap import Keymap
from explorer.views.rendering.themes import load_themes
from tests.support.files import to_windows_text, write_file

CALCULATOR = load_scenario("calculator")
TOML = (scenarios._BUNDLED_DIRECTORY / "calculator.toml").read_text()


@pytest.fixture
def write_temp_file(tmp_path):
    return partial(write_file, tmp_path)


def test_windows_files_read_as_clean_ones(write_temp_file):
    assert load_scenario(str(write_temp_file("calculator.toml", to_windows_text(TOML)))) == CALCULATOR
    write_temp_file("config/decision-explorer/config.toml", to_windows_text('theme = "thème"'))
    assert load_config().theme == "thème"
    write_temp_file(
        "config/decision-explorer/themes/thème.toml",
        to_windows_text((paths.get_bundled_directory("themes") / "dark.toml").read_text()),
    )
    themes, faults = load_themes()
    assert (themes["thème"], faults) == (themes["dark"], [])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('question = "', "question = ", "line 15"),
        ("question =", "questoin =", "questoin"),
        ('kind = "calculator"', 'kind = "shell"', r"tools\[0\].kind"),
        ('command = "CALCULATE:"', "", r"tools\[0\]` needs a `command"),
        ('"CALCULATE", "ANSWER"', '"A", "A"', "`options`: Both"),
        ("[contrast]\nCALCULATE", "[contrast]\nCOUNT", "contrast.COUNT"),
    ],
)
def test_faulty_scenarios_name_the_line_or_key(write_temp_file, old, new, cause):
    with pytest.raises(UserError, match=cause):
        load_scenario(str(write_temp_file("mine.toml", TOML.replace(old, new))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_scenario_reads_in_each_encoding(write_temp_file, encoding):
    text = TOML.replace("Never", "“Jamais” à 5 €:")
    scenario = load_scenario(str(write_temp_file("a.toml", text, encoding)))
    assert scenario.system == CALCULATOR.system.replace("Never", "“Jamais” à 5 €:")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_unicode_is_never_taken_for_another_encoding(write_temp_file, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert files.read_text(write_temp_file("a.txt", text, encoding)) == text


def test_binary_and_oversized_files_are_refused(write_temp_file, monkeypatch):
    with pytest.raises(UserError, match="not text"):
        files.read_text(write_temp_file("a.txt", "PK\3\4\0\0"))
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        files.read_text(write_temp_file("a.txt", "x" * 11))


def test_keeping_a_theme_leaves_the_rest_of_the_config(write_temp_file):
    write_temp_file("config/decision-explorer/config.toml", '# mine\nmodel = "a/b"\n[keys]\nundo = "Z"\n')
    save_theme("light")
    config = load_config()
    assert (config.model, config.theme, config.keys) == ("a/b", "light", {"undo": "Z"})
    assert "# mine" in get_config_path().read_text()


def test_own_keys_replace_the_defaults():
    keymap = Keymap({"undo": "c ctrl+z"})
    assert [keymap.get_action(key, key) for key in ("c", "ctrl+z", "u")] == ["undo", "undo", None]
    for keys in ({"fly": "x"}, {"undo": "spacebar"}, {"undo": "x", "redo": "x"}):
        with pytest.raises(UserError, match=r"`keys\."):
            Keymap(keys)
