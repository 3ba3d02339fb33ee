"""The app, driven by keys, against its real worker."""

import os
import random
import re
import signal

import pytest
from rich.cells import cell_len
from textual import events
from textual.geometry import Size

from explorer import paths
from explorer.analysis.query import ModelInfoQuery
from explorer.config import load_config
from explorer.core.units import Unit
from explorer.datasets.scenarios import _BUNDLED_DIRECTORY
from explorer.formatting import format_signed
from explorer.keys import ACTIONS
from explorer.session import catalogue
from explorer.session.store import SessionReader, SessionWriter
from explorer.tui.dialogs import ConfirmDialog
from explorer.tui.screens import StudyScreen
from explorer.workspace import conversations
from tests.support import tiny
from tests.support.drivers import (
    NAMES,
    TEXT,
    create_engine,
    create_live_app,
    create_replay_app,
    get_notice,
    get_screen_text,
    press_keys,
    read_steps,
    replace_snapshot_fields,
    run_app,
    wait_until,
    wait_until_idle,
)
from tests.support.manual_client import SCENARIO
from tests.support.reference_model import ReferenceModel

FRANCE = "What is the capital of France?"


@pytest.fixture
def raw_arguments(tiny_model):
    return {"model": tiny_model, "text": TEXT, "options": NAMES}


@pytest.fixture
def chat_arguments(tiny_model, tmp_path):
    (tmp_path / "pick.toml").write_text(SCENARIO)
    return {"model": tiny_model, "scenario": str(tmp_path / "pick.toml"), "options": ("Yes", "No")}


def get_search_keys(name):
    return "/", [name], "enter"


def get_unit_row(app, name):
    return next(line for line in app.explorer.units.text.splitlines() if f"] {name} " in line)


def get_cursor_unit(app):
    pane = app.explorer.units
    return pane.view.get_unit(app.stage.snapshot, pane.frame)


async def test_the_four_facts_by_keystroke():
    async with run_app(create_live_app(contrast=[FRANCE])) as pilot:
        app = pilot.app
        assert all(
            text in get_screen_text(app) for text in ("CALCULATE: 12 + 7", "ANSWER: 19", "gap +1.75", "Neurons · L24")
        )
        assert app.explorer.pane is app.explorer.units

        await press_keys(pilot, *"]]]]", "s", "3")
        names = [line.split()[2] for line in app.explorer.units.text.splitlines()[1:6]]
        assert (names[0], names[4]) == ("L28.N2127", "L28.N759")
        assert all(text in get_unit_row(app, "L28.N2127") for text in ("−0.174", " +0.077", "bystander"))
        assert " −0.217" in get_unit_row(app, "L28.N759")

        await press_keys(pilot, *get_search_keys("l31.n27"))
        zeroed, patched, *note = get_unit_row(app, "L31.N27").split()[-4:]
        assert [float(zeroed), float(patched)] == pytest.approx([2.3061, 0.1595], abs=1e-3)
        assert note == ["always", "on"]

        lens = app.explorer.panes[1].text
        for name in ("L21.N114", "L31.N2359", "L31.N2373"):
            await press_keys(pilot, *get_search_keys(name), "space")
        assert "FLIPPED" in get_screen_text(app) and "gap +1.75 → −0.50" in get_screen_text(app)
        assert app.explorer.panes[1].text != lens
        await press_keys(pilot, "r")
        assert "│ model  ▹ANSWER: 19" in get_screen_text(app)

        await press_keys(pilot, "c", *get_search_keys("L19.H0"), "p")
        assert all(text in get_screen_text(app) for text in ("emerges L24", "commits L19", "+1.75 → −0.61"))

        await press_keys(pilot, "c", "e", "ctrl+k", "tab", "enter")
        assert "prompt edited: gap +1.75 → " in get_screen_text(app)
        assert "Never do arithmetic" not in get_screen_text(app)
        await press_keys(pilot, "u", "n")
        assert "CALCULATE:▶ 12 + 7" in get_screen_text(app) and "least certain token" in get_screen_text(app)
        await press_keys(pilot, "n")
        assert "▶ANSWER: 19" in get_screen_text(app)
        await press_keys(pilot, "I", ["What is 6 * 7?"], "enter")
        assert "▶CALCULATE: 6 * 7" in get_screen_text(app) and "TOOL RESULT: 42" in get_screen_text(app)


async def test_holding_space_ends_right_and_rows_stay_put(raw_arguments):
    async with run_app(create_live_app(**raw_arguments)) as pilot:
        live = pilot.app.stage.live
        await pilot.app.action_act("down")  # with no rest, in which the toggle would be foreseen
        unit, rows = get_cursor_unit(pilot.app), live.snapshot.state.rows
        for _ in range(41):
            await pilot.app.action_act("toggle")
            assert len(live.requests.open) <= 1
        assert live.snapshot.is_stale("table")
        await wait_until_idle(pilot)
        assert (
            [intervention.target.unit for intervention in live.snapshot.run.interventions]
            == [unit]
            == [get_cursor_unit(pilot.app)]
        )
        assert live.snapshot.state.rows is rows and not live.snapshot.fallbacks
        gap = ReferenceModel(raw_arguments["model"]).compute_gap(live.snapshot.run, live.snapshot.scored)
        assert f"→ {format_signed(gap)}" in get_screen_text(pilot.app)


async def test_a_dead_worker_is_explained_and_restarts_on_a_key(raw_arguments):
    async with run_app(create_live_app(**raw_arguments)) as pilot:
        app = pilot.app
        table = app.explorer.units.text
        os.kill(app.sessions.worker.pid, signal.SIGKILL)
        await wait_until(lambda: "was killed" in get_notice(app))
        assert app.explorer.units.text == table
        await press_keys(pilot, "space", "R")
        assert not app.stage.snapshot.fallbacks and app.stage.snapshot.lens.gap != app.stage.snapshot.baseline.gap


async def test_mistakes_are_messages_and_lose_nothing(raw_arguments):
    async with run_app(create_live_app(**raw_arguments, ablate=["L9.N1"])) as pilot:
        app = pilot.app
        assert "L9.N1 off is not applied. Unknown unit L9.N1: the layers are" in get_screen_text(app)
        await press_keys(pilot, *get_search_keys("L1.N999"))
        assert "has neurons 0 to 47" in get_screen_text(app)
        await press_keys(pilot, "escape", "o", "3", ["x"], "enter", ["x"], "enter")
        assert "Both options are 'x'" in get_screen_text(app)
        await press_keys(pilot, "escape")
        before = app.stage.snapshot.lens
        app.stage.live.apply_action(conversations.ask_question, "word " * 2000)
        await wait_until_idle(pilot)
        assert "more than the model's context" in get_notice(app)
        await press_keys(pilot, "u")
        assert app.stage.snapshot.lens is before
    async with run_app(create_live_app(model="some/model")) as pilot:
        assert "the hub cannot be reached" in " ".join(pilot.app.explorer.units.text.split())


async def test_a_typed_tool_result_goes_back_to_the_model(tmp_path):

    (tmp_path / "s.toml").write_text(
        (_BUNDLED_DIRECTORY / "calculator.toml").read_text().replace('kind = "calculator"', 'kind = "user"')
    )
    async with run_app(create_live_app(model=tiny.SMALL, scenario=str(tmp_path / "s.toml"))) as pilot:
        await press_keys(pilot, ["20"], "enter")
        assert "TOOL RESULT: 20" in get_screen_text(pilot.app)


async def test_replayed_panes_equal_the_live_ones(chat_arguments):
    def get_pane_texts(app):
        conversation, lens, attention, units = (pane.text.splitlines() for pane in app.explorer.panes)
        return app.explorer.header.text.splitlines()[0], conversation, lens, attention, units[:16]

    displayed = []
    async with run_app(create_live_app(**chat_arguments)) as pilot:
        await press_keys(pilot, "2")
        for keys in (
            "",
            "4 space",
            "]",
            "s 3",
            "p",
            "a",
            "3 space",
            "M",
            "f",
            "r",
            "2 v",
            "1 v",
            "4 d",
            "u",
            "t",
            "4 v",
        ):
            await press_keys(pilot, *keys.split())
            await press_keys(pilot, "4")
            displayed.append((pilot.app.stage.live.journal.number, get_pane_texts(pilot.app)))
        path = pilot.app.stage.autosave.path
    async with run_app(create_replay_app(path), size=(160, 51)) as pilot:  # the timeline takes three rows
        for number, live in dict(displayed).items():
            await press_keys(pilot, "#", [str(number + 1)], "enter")
            assert get_pane_texts(pilot.app) == live, number


async def test_a_replay_plays_and_continues_live_as_a_new_session():
    tour = catalogue.find_session("gpt2-names-tour")
    before = tour.read_bytes()
    async with run_app(create_replay_app(tour)) as pilot:
        app = pilot.app
        await press_keys(pilot, "G")
        assert "was not recorded" in get_screen_text(app)
        await press_keys(pilot, "m")
        assert "This is a replay" in get_notice(app)
        await press_keys(pilot, "space")
        assert app.stage.source.playing
        await press_keys(pilot, "space", ".", "R")
        assert "off: L9.H9" in get_screen_text(app) and not app.stage.snapshot.recorded
        await press_keys(pilot, "u")
        assert "no intervention" in get_screen_text(app)
    assert tour.read_bytes() == before
    assert SessionReader(catalogue.find_session(None)).length == 4


async def test_a_missing_model_is_not_downloaded_without_a_yes(tmp_path):
    step = SessionReader(catalogue.find_session("gpt2-names-tour")).read_step(0)
    foreign = replace_snapshot_fields(step, model=step.snapshot.model.replace_fields(name="some/model"))
    SessionWriter(tmp_path / "a.session").create_file({0: foreign})
    async with run_app(create_replay_app(tmp_path / "a.session")) as pilot:
        await press_keys(pilot, "R")
        assert isinstance(pilot.app.screen, ConfirmDialog)
        await press_keys(pilot, "y")
        assert "the hub cannot be reached" in get_notice(pilot.app)


async def test_saving_asks_before_overwriting_and_survives_an_unwritable_folder(raw_arguments, tmp_path, monkeypatch):
    (tmp_path / "data").write_text("in the way")
    monkeypatch.chdir(tmp_path)
    async with run_app(create_live_app(**raw_arguments)) as pilot:
        app, mine = pilot.app, tmp_path / "mine.session"
        await wait_until(lambda: "NOT SAVED" in app.explorer.header.text)
        await press_keys(pilot, "q")
        assert "Quit and lose it?" in get_screen_text(app)
        mine.write_text("precious")
        await press_keys(pilot, "n", "w", ["./mine"], "enter", "n")
        assert mine.read_text() == "precious"
        await press_keys(pilot, "w", "enter", "y")
        await wait_until(lambda: "NOT SAVED" not in app.explorer.header.text)
        await press_keys(pilot, "space", ";", ["why"], "enter", "E")
    assert SessionReader(mine).read_step(1).note == "why"
    assert "Neurons" in (tmp_path / "decision-explorer-1.svg").read_text()


async def test_the_study_screen_opens_a_prompt_with_its_consensus(chat_arguments):
    async with run_app(create_live_app(**chat_arguments)) as pilot:
        app = pilot.app
        await press_keys(pilot, "S")
        assert isinstance(app.screen, StudyScreen) and "gap by prompt" in get_screen_text(app)
        await press_keys(pilot, "l", "enter")
        study = app.stage.snapshot.study
        assert app.stage.snapshot.conversation.question == "Two"
        assert get_cursor_unit(app) == study.consensus[0]
        await press_keys(pilot, "space", "Y")
        assert "Yes prompts move by" in get_screen_text(app)


async def test_themes_switch_live_are_kept_and_may_be_broken(raw_arguments):
    directory = paths.make_private_directory(paths.get_config_directory() / "themes")
    (directory / "broken.toml").write_text(
        (paths.get_bundled_directory("themes") / "dark.toml").read_text().replace("#af87ff", "mauve")
    )
    async with run_app(create_replay_app(catalogue.find_session("gpt2-names-tour"))) as pilot:
        assert "`accent`: 'mauve' is not a colour" in get_notice(pilot.app)
        for key in "1243":
            before = pilot.app.stage.palette.ramp
            await press_keys(pilot, "T", key)
            assert pilot.app.stage.palette.ramp != before
    assert load_config().theme == "light"


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_awkward_text_never_breaks_a_row(tiny_model, size):
    text = "[/INST] x[i] 你好世界 👩‍👩‍👧 ❤️ שלום \x1b[2J\x9b\u202e e\u0301 " + "w" * 200
    async with run_app(create_live_app(model=tiny_model, text=text), size) as pilot:
        for keys in ("", "3 v", "v", "1 g v", "4 d", "=", "escape ?", "escape z"):
            await press_keys(pilot, *keys.split())
            displayed = get_screen_text(pilot.app)
            assert {cell_len(line) for line in displayed.split("\n")} == {size[0]}
            assert not set(displayed) & set("\x1b\x9b\u202e\u200d\ufe0f")
        await press_keys(pilot, "1", "g")
        assert "[/INST] x[i] 你好世界" in get_screen_text(pilot.app)


async def test_the_mouse_works(raw_arguments):
    async with run_app(create_live_app(**raw_arguments)) as pilot:
        live = pilot.app.stage.live
        await pilot.click("#lens", offset=(76, 5))
        await wait_until_idle(pilot)
        assert live.snapshot.layer == tiny.LAYERS - 1
        await pilot.click("#units", offset=(2, 4))
        await wait_until_idle(pilot)
        assert live.snapshot.current.interventions[0].target.unit == live.snapshot.layout.get_unit(
            live.snapshot.state.rows[2]
        )
        await pilot.click("#attention", offset=(20, 3))
        await press_keys(pilot, "space")
        assert live.snapshot.find_unit_intervention(Unit.from_string("L5.H2"))


async def test_three_thousand_random_keys_end_on_the_true_gap(chat_arguments, tmp_path, monkeypatch):

    monkeypatch.chdir(tmp_path)
    rng = random.Random(int(os.environ.get("KEYS_SEED", 0)))
    keys = [key for action in ACTIONS.values() for key in action.keys if key not in "q:OEw"]
    keys += ["space", "enter", "escape", "j", "v", "4"] * 5
    async with run_app(create_live_app(**chat_arguments)) as pilot:
        app, notices = pilot.app, []
        app.stage.live.listener.failed = lambda failure: notices.append(failure.message)
        for number in range(3000):
            if rng.random() < 0.01:
                size = Size(rng.randint(20, 200), rng.randint(6, 60))
                app._driver._size = size
                app.post_message(events.Resize(size, size))
            key = rng.choice(keys)
            if app.screen is not app.explorer and rng.random() < 0.3:
                key = rng.choice(["enter", "escape", "2"])
            app.post_message(events.Key(key, key if len(key) == 1 else None))
            if number % 5 == 0:
                await pilot.pause(0.001)
            if number % 250 == 0:
                await wait_until_idle(pilot)
        await pilot.resize_terminal(160, 48)
        await press_keys(pilot, *["escape"] * 4)
        live = app.stage.live
        while live.snapshot.lens is None:  # a reply may hold no decision
            await press_keys(pilot, "u")
        assert not [notice for notice in notices if "Unexpected fault" in notice or "Cannot write" in notice]
        snapshot, engine = live.snapshot, create_engine(chat_arguments["model"])
        assert live.journal.number > 200
        engine.run_query(ModelInfoQuery())
        contrasts = engine.context.get_contrast_ids(snapshot.contrast) if snapshot.contrast_stats else ()
        gap = ReferenceModel(chat_arguments["model"], contrasts=contrasts).compute_gap(snapshot.run, snapshot.scored)
        assert snapshot.lens.gap == pytest.approx(gap, abs=1e-3)
        assert format_signed(snapshot.lens.gap) in app.explorer.header.text
        path = app.stage.autosave.path
    steps = read_steps(path)
    assert len(steps) == live.journal.number + 1 and not any(step.lost for step in steps)


async def test_ctrl_c_in_an_editor_keeps_the_text_and_branches_are_listed(chat_arguments):
    async with run_app(create_live_app(**chat_arguments)) as pilot:
        await press_keys(pilot, "e", ["Mine. "], "ctrl+c")
        assert "Your text is still here" in get_screen_text(pilot.app)
        await press_keys(pilot, "tab", "enter", "B")
        assert re.search(r"2 gap .* edit the system prompt", get_screen_text(pilot.app))
        assert pilot.app.stage.snapshot.conversation.messages[0].content == "Mine. Pick."
        await press_keys(pilot, "1")
        assert pilot.app.stage.snapshot.conversation.messages[0].content == "Pick."


async def test_keys_before_the_model_has_loaded_and_notes_after_resuming_are_kept(raw_arguments):
    app = create_live_app(**raw_arguments)
    async with app.run_test() as pilot:
        await pilot.press("L", "A", "t")
        assert app.stage.snapshot.model is None
        await press_keys(pilot)
        await press_keys(pilot, "space")
    async with run_app(create_replay_app(catalogue.find_session(None))) as pilot:
        assert pilot.app.stage.snapshot.display.linear
        await press_keys(pilot, ">", "R", ";", ["later"], "enter", "O", "escape")
    assert [step.note for step in SessionReader(catalogue.find_session(None)).iter_steps()] == ["", "", "later"]


async def test_pasted_text_is_shown_safely_and_reaches_the_model_unchanged(chat_arguments):
    pasted = "a\tb ❤\ufe0f \x1b[31m"
    async with run_app(create_live_app(**chat_arguments)) as pilot:
        app = pilot.app
        for key, accept in (("i", ["enter"]), ("C", ["tab", "enter"])):
            await press_keys(pilot, key)
            app.post_message(events.Paste(pasted))
            await wait_until(lambda: "a⇥b ❤\\ufe0f ␛[31m" in get_screen_text(app))
            await press_keys(pilot, *accept)
        assert app.stage.snapshot.conversation.question == pasted
        assert app.stage.snapshot.contrast_stats.prompts == (pasted,)
        await press_keys(pilot, "u", "i", ["Again"], "enter")
        assert len(app.stage.snapshot.contrast_stats.prompts) == 4
