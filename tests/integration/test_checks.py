import csv
import json
from pathlib import Path

import distributed
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from explorer import paths
from explorer.agent.labels import get_expected_option
from explorer.analysis.query import ModelInfoQuery
from explorer.api.model import Model
from explorer.controller import jobs
from explorer.core.checks import UNSET_SCENARIO, Variant
from explorer.core.events import QueryResult
from explorer.core.runs import Intervention, Run, Scale
from explorer.core.scenario import Prompt, Scenario, Tool
from explorer.core.targets import parse_target
from explorer.datasets.prompts import PromptFile
from explorer.datasets.scenarios import load_scenario
from explorer.engine import core, dask_client
from explorer.engine.in_process_client import InProcessClient
from explorer.errors import UserError
from explorer.experiments.check.queries import CheckQuery, ReplyBatchQuery
from explorer.experiments.check.summary import rank_questions
from explorer.experiments.check.verdicts import PassRate
from explorer.export.data import serialize_snapshot
from explorer.views.experiments.check_screen import BlameView
from explorer.workspace import checks
from tests.support import tiny
from tests.support.drivers import create_live_app, get_screen_text, press_keys, run_app, run_command, start_exploration
from tests.support.manual_client import AutosavingClient

DATA = Path(__file__).parents[1] / "data"
QUESTIONS, SUPPORT = DATA / "support-questions.csv", DATA / "support.toml"
FEW = {
    "Where is order 3318?": "SEARCH",
    "Order 5120 arrived damaged.": "REFUND",
    "Let me talk to a human please.": "ESCALATE",
    "Do you sell tents?": "ANSWER",
}
SMALL = ("--model", tiny.SMALL)


@pytest.fixture(autouse=True)
def _loaded_once(get_engine, monkeypatch):
    for module in (dask_client, core):
        monkeypatch.setattr(module, "EngineCore", lambda spec: get_engine(spec.name))


def write_table(directory, rows=FEW, header=("prompt", "expected")):
    with (path := directory / "questions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows.items()])
    return path


def run_check(capsys, *argv):
    status, out, err = run_command(capsys, "check", *argv, "--json")
    assert status in (0, 1), err
    return status, json.loads(out)


def get_generated_options(variant):
    return [row["wrote"] for row in variant["rows"]]


def test_dropping_the_refund_example_fixes_six_and_breaks_six(capsys, tmp_path):
    lines = SUPPORT.read_text().splitlines()
    kept = (line for line in lines if not ("role" in line and ("2210" in line or "refunded" in line)))
    (other := tmp_path / "no-example.toml").write_text("\n".join(kept))
    status, data = run_check(capsys, QUESTIONS, "--scenario", SUPPORT, "--scenario", other)
    assert [(v["name"], v["right"]) for v in data["variants"]] == [("support", 12), ("no-example", 12)]
    assert (status, len(data["fixed"]), len(data["broken"])) == (1, 6, 6)
    refunds = {row["prompt"] for row in data["variants"][0]["rows"] if row["expected"] == "REFUND"}
    assert len(refunds) == 5
    assert refunds <= set(data["broken"])
    assert not list(paths.get_checkpoints_directory().iterdir())


def test_options_and_margins_are_those_of_plain_generate(capsys, tmp_path):
    rule, scenario = " Never invent order details.", load_scenario("support")
    _, data = run_check(capsys, write_table(tmp_path), *SMALL, "--scenario", "support", "--remove", rule)
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMALL)
    model = AutoModelForCausalLM.from_pretrained(tiny.SMALL, dtype=torch.float32)
    firsts = [tokenizer.encode(option)[0] for option in scenario.options]
    for variant, removed in zip(data["variants"], ("", rule), strict=True):
        for row in variant["rows"][::2] if removed else variant["rows"][1::2]:
            turns = [{"role": m.role, "content": m.content.replace(removed, "")} for m in scenario.preamble]
            turns.append({"role": "user", "content": row["prompt"]})
            ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
            generated = model.generate(
                **ids, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True
            )
            text = tokenizer.decode(generated.sequences[0, ids["input_ids"].shape[1] :])
            assert row["wrote"] == next((o for o in scenario.options if text.startswith(o)), None)
            if row["wrote"]:
                best, second = generated.logits[0][0, firsts].topk(2).values
                assert row["margin"] == pytest.approx(float(best - second), abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text", "gpt2"])
def test_sequences_run_together_give_what_each_gives_alone(family, tmp_path, get_engine):
    engine = get_engine(str(tiny.build_model(tmp_path, family)))
    engine.run_query(ModelInfoQuery())
    acting = [Intervention(parse_target(p), Scale(0.5)) for p in ("L1.MLP", "L2.MLP@all", "L0.MLP@1")]
    ids = [(5, 6, 7, 8, *tail) for tail in ((9,), (9, 10, 11), (12, 13), (9, 10, 14))]
    runs = [Run(token_ids).add_interventions([*acting, Intervention(parse_target("@2"))]) for token_ids in ids]
    after = engine.context.backend.make_batch_predictor()
    for more in ((), (20,), (20, 21)):
        actual = after([(run, run.ids + more) for run in runs])
        if family in ("llama", "gpt2"):
            assert all(row is not None for row in actual)
        for run, row in zip(runs, actual, strict=True):
            ((alone,),) = engine.context.backend.compute_logprobs(run, run.ids + more, len(run.ids + more) - 1)
            if row is not None:
                np.testing.assert_allclose(row - row.max(), alone - alone.max(), atol=1e-4)


def test_an_intervention_acts_at_each_questions_own_decision(get_engine):
    """The replies name the answer only after some words, and after more for some than others."""
    engine, options = get_engine(tiny.SMALL), ("Paris", "Rome")
    questions = ["What is the capital of Italy?", "Name the biggest city in France."]
    scenario = Scenario("cities", options=options, max_tokens=20)
    plain = Variant("", scenario, ())
    acting = tuple(Intervention(parse_target(f"L{layer}.ATTN")) for layer in range(20, 28))
    check = CheckQuery(
        (plain, plain.replace_fields(interventions=acting)), tuple(Prompt(q, UNSET_SCENARIO) for q in questions)
    )
    for question, (before,), (after,) in zip(questions, *engine.run_query(check), strict=True):
        prompt = Prompt(question, scenario)
        decision = engine.context.first_decision(prompt, ())
        assert decision.position > len(
            engine.context.template.encode_messages(
                scenario, plain.build_prompt(prompt.replace_fields(scenario=UNSET_SCENARIO)).messages, prompt=True
            )
        )
        gaps = [engine.context.backend.compute_gap(Run(decision.ids, a), decision.scored) for a in ((), acting)]
        assert [before.gap, after.gap] == pytest.approx(gaps, abs=1e-3)
        assert before.options == (decision.taken,)
        assert abs(before.gap - after.gap) > 1


def test_one_variant_fails_only_if_a_question_is_wrong(capsys, tmp_path):
    argv = (*SMALL, "--scenario", "support")
    _, data = run_check(capsys, write_table(tmp_path), *argv)
    own = {row["prompt"]: row["wrote"] for row in data["variants"][0]["rows"] if row["wrote"]}
    assert run_check(capsys, write_table(tmp_path, own), *argv)[0] == 0
    other = {text: "REFUND" if option != "REFUND" else "SEARCH" for text, option in own.items()}
    status, out, _ = run_command(capsys, "check", write_table(tmp_path, other), *argv)
    assert status == 1
    assert f"0 of {len(own)} right" in out


def test_a_change_breaks_a_question_of_which_nothing_is_expected(capsys, tmp_path):
    (path := tmp_path / "questions.txt").write_text("What is 3 + 4?\nWhat is 12 * 9?\n")
    status, data = run_check(capsys, path, *SMALL, "--ablate", "L29.RESID", "--max-tokens", 6)
    assert get_generated_options(data["variants"][1]) != get_generated_options(data["variants"][0])
    assert status == 1
    assert data["broken"]
    assert data["variants"][0]["rows"][0]["expected"] is None


def test_logged_conversations_take_the_scenarios_prompt(capsys, tmp_path):
    logs = (
        {"messages": [{"role": "system", "content": "Be rude."}, {"role": "user", "content": text}], "expected": label}
        for text, label in FEW.items()
    )
    (path := tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, logs)))
    logged, typed_result = (
        run_check(capsys, p, *SMALL, "--scenario", "support")[1] for p in (path, write_table(tmp_path))
    )
    for ours, theirs in zip(*(item["variants"][0]["rows"] for item in (logged, typed_result)), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)


def test_an_interrupted_check_continues(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("explorer.experiments.check.queries._BATCH_SIZE", 2)
    compute, queries = ReplyBatchQuery.compute_result, []

    def compute_with_interrupt(query, *rest):
        queries.append(query.questions[0].text)
        if len(queries) == 2:
            raise KeyboardInterrupt
        return compute(query, *rest)

    monkeypatch.setattr(ReplyBatchQuery, "compute_result", compute_with_interrupt)
    argv = ("check", write_table(tmp_path), *SMALL, "--scenario", "support", "--json")
    assert not run_command(capsys, *argv)[1]
    assert len(json.loads(run_command(capsys, *argv)[1])["variants"][0]["rows"]) == 4
    first, _, third, _ = FEW
    assert queries == [first, third, third]


def test_samples_are_the_replies_of_successive_seeds(capsys, tmp_path, get_engine):
    question, sampling = ("Where is order 3318?", ("--temperature", 1, "--seed", 3, "--max-tokens", 6))
    path = write_table(tmp_path, {question: "SEARCH"})
    _, data = run_check(capsys, path, *SMALL, "--scenario", "support", "--samples", 5, *sampling)
    scenario = load_scenario("support").replace_fields(temperature=1.0, max_tokens=6)
    alone = (Prompt(question, scenario.replace_fields(seed=seed)) for seed in range(3, 8))
    decisions = [get_engine(tiny.SMALL).context.first_decision(item, scenario.preamble) for item in alone]
    taken = [decision and decision.taken for decision in decisions]
    (row,) = data["variants"][0]["rows"]
    assert {e["option"]: e["count"] for e in row["samples"]} == {t: taken.count(t) for t in taken}
    assert row["interval"][0] <= row["rate"] == taken.count("SEARCH") / 5 <= row["interval"][1]
    assert PassRate(8, 10).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)


def test_files_are_written_safely_and_the_session_verifies(capsys, tmp_path):
    output, session = tmp_path / "out.csv", tmp_path / "check.session"
    argv = ["check", write_table(tmp_path, {"=1+1": "ANSWER"}), *SMALL, "--csv", output]
    assert run_command(capsys, *argv, "--save", session, "--patch", "L20.RESID")[0] in (0, 1)
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [row["prompt"] for row in rows] == ["'=1+1"] * 2
    assert "exists" in run_command(capsys, *argv)[2]
    status, out, err = run_command(capsys, "verify", session)
    assert status == 0, out + err
    for name in ("out.json", "out.html", "again.csv"):
        assert run_command(capsys, "export", session, "-o", tmp_path / name)[0] == 0
    assert "=1+1" in (tmp_path / "out.html").read_text()
    assert (tmp_path / "again.csv").read_text() == output.read_text()
    (step,) = json.loads((tmp_path / "out.json").read_text())["steps"]
    assert [get_generated_options(v)[0] or "" for v in step["check"]["variants"]] == [row["wrote"] for row in rows]


@pytest.mark.parametrize(
    ("label", "argv", "message"),
    [
        ("REFUDN", (), "no such option"),
        ("REFUND", ("--samples", 3), "--temperature"),
        ("REFUND", ("--remove", "no such text"), "does not stand"),
        ("REFUND", ("--remove", "order"), "times"),
        ("REFUND", ("--ablate", "@900"), "share only their first"),
        ("REFUND", ("--ablate", "L99.MLP"), "99"),
    ],
)
def test_mistakes_are_named(capsys, tmp_path, label, argv, message):
    path = write_table(tmp_path, {"My mug broke.": label})
    status, _, err = run_command(capsys, "check", path, *SMALL, "--scenario", "support", *argv)
    assert status == 2
    assert message in err


def test_a_question_that_is_too_long_is_named_and_the_rest_go_on(capsys, tmp_path):
    rows, argv = {"word " * 9000: "ANSWER"}, (*SMALL, "--json")
    status, _, err = run_command(capsys, "check", write_table(tmp_path, rows), *argv)
    assert (status, "cannot be asked any question" in err) == (2, True)
    status, data = run_check(capsys, write_table(tmp_path, rows | {"Name a fruit.": "ANSWER"}), *SMALL)
    long, short = data["variants"][0]["rows"]
    assert (status, long["wrote"], short["problem"]) == (1, None, None)
    assert "more than the model's context" in long["problem"]


def test_a_label_may_be_a_tools_name_or_a_reply():
    support = load_scenario("support")
    native = Scenario(style="native", options=("<call>", "*"), tools=(Tool("add", "fixed"),))
    cases = [(support, "search_orders"), (support, "REFUND: 12"), (native, "add"), (native, "answer")]
    actual = [get_expected_option(Prompt("", scenario, expected=label)) for scenario, label in cases]
    assert actual == ["SEARCH", "REFUND", "<call>", "*"]


def test_blame_counts_what_each_removal_does(capsys, tmp_path, get_engine):
    path = write_table(tmp_path, {"What is 3 + 4?": "CALCULATE", "Name a fruit.": "CALCULATE"})
    _, data = run_check(capsys, path, *SMALL, "--blame", "--max-tokens", 6)
    assert {"message", "sentence"} <= {part["level"] for part in data["blame"]}
    fixes = [len(part["fixed"]) for part in data["blame"]]
    assert fixes == sorted(fixes, reverse=True)
    moving = [part for part in data["blame"] if part["fixed"] or part["broken"]]
    for part in (moving[0], moving[-1]):
        place = f"@{part['first']}-{part['last']}"
        _, alone = run_check(capsys, path, *SMALL, "--ablate", place, "--max-tokens", 6)
        assert (alone["fixed"], alone["broken"]) == (part["fixed"], part["broken"])


def test_the_apis_blame_equals_the_commands(capsys, tmp_path, get_engine):
    path = write_table(tmp_path, {"Name a fruit.": "CALCULATE"})
    _, data = run_check(capsys, path, *SMALL, "--blame", "--max-tokens", 2)
    result = Model(InProcessClient(get_engine(tiny.SMALL))).check(path, max_tokens=2).blame()
    assert result.values.tolist() == [[len(p["fixed"]), len(p["broken"])] for p in data["blame"]]


def test_two_models_give_the_variants_that_each_gives_alone(capsys, tmp_path, tiny_model):
    argv = (write_table(tmp_path), "--scenario", "support", "--max-tokens", 2)
    _, both = run_check(capsys, *argv, "--model", tiny_model, *SMALL, "--ablate", "L25.MLP")
    _, alone = run_check(capsys, *argv, *SMALL, "--ablate", "L25.MLP")
    assert list(map(get_generated_options, both["variants"][1:])) == list(map(get_generated_options, alone["variants"]))
    assert len({variant["name"] for variant in both["variants"]}) == 3
    assert not list(paths.get_checkpoints_directory().iterdir())


def test_blame_lists_each_part_as_it_comes_and_an_unfinished_one_verifies(get_engine, tmp_path, capsys):
    explorer = AutosavingClient.from_arguments(get_engine(tiny.SMALL), max_tokens=6)
    path = write_table(tmp_path, {"What is 3 + 4?": "ANSWER", "What is 5 + 1?": "CALCULATE"})
    explorer.apply_action(jobs.start_check, checks.read_questions(explorer.run_until_idle(), PromptFile(path)))
    explorer.live.apply_action(jobs.start_blame)
    explorer.run_until_idle(holding=CheckQuery)
    number = explorer.find_query_number(CheckQuery)
    *_, whole = answers = [event for event in explorer.collect_events(number) if isinstance(event, QueryResult)]
    explorer.deliver_events(number, answers[:2])
    explorer.live.cancel_work()
    snapshot, view = explorer.live.snapshot, BlameView()
    assert view.get_title(snapshot) == f"Blame · 2 of {len(whole.value) - 1} parts so far"
    assert [[row.written for row in rows] for rows in view.get_verdict(snapshot).rows] == [
        [samples[0] for samples in replies] for replies in whole.value[:3]
    ]
    assert (
        view.get_analysis(snapshot).to_result(snapshot) is None and "blame" not in serialize_snapshot(snapshot)["check"]
    )
    assert view.count_rows(view.get_verdict(explorer.read_saved_steps()[-1].snapshot)) == 2
    assert run_command(capsys, "verify", explorer.autosave.path)[0] == 0


def test_a_cancelled_blame_resumes_after_its_last_finished_variant(get_engine, tmp_path, monkeypatch):
    explorer = AutosavingClient.from_arguments(get_engine(tiny.SMALL), max_tokens=6)
    path = write_table(tmp_path, {"What is 3 + 4?": "ANSWER"})
    explorer.apply_action(jobs.start_check, checks.read_questions(explorer.run_until_idle(), PromptFile(path)))
    explorer.live.apply_action(jobs.start_blame)
    explorer.run_until_idle(holding=CheckQuery)
    number = explorer.find_query_number(CheckQuery)
    plan = explorer.waiting[number]
    *partial, final = (e for e in explorer.collect_events(number) if isinstance(e, QueryResult))
    explorer.deliver_events(number, partial[:-1])
    explorer.live.cancel_work()

    compute, variants = ReplyBatchQuery.compute_result, []
    monkeypatch.setattr(
        ReplyBatchQuery, "compute_result", lambda query, *rest: variants.append(query.variant) or compute(query, *rest)
    )
    verdict = checks.list_verdicts(explorer.apply_action(jobs.start_blame))[1]
    assert variants == [plan.variants[-1]]
    assert [rows[0].written.gap for rows in verdict.rows] == pytest.approx(
        [outcome.gap for ((outcome,),) in final.value], abs=1e-4
    )


def test_a_reply_that_takes_no_option_is_quoted(capsys, tmp_path, get_engine):
    (agent := tmp_path / "chatty.toml").write_text(
        'system = "Be brief."\nquestion = "Hello?"\noptions = ["YES", "NO"]\nmax_tokens = 6'
    )
    argv = write_table(tmp_path, {"Name a fruit.": "YES"}), *SMALL, "--scenario", agent
    (row,) = run_check(capsys, *argv)[1]["variants"][0]["rows"]
    reply = start_exploration(get_engine(tiny.SMALL), scenario=str(agent), prompt="Name a fruit.").live.snapshot
    assert row["wrote"] is None and row["instead"]
    assert reply.conversation.messages[-1].content.startswith(row["instead"])
    assert f'no option: "{row["instead"][:8]}' in run_command(capsys, "check", *argv)[1]


def test_a_choice_checks_its_edits_and_the_decision_on_screen(get_engine):
    model = Model(InProcessClient(get_engine(tiny.SMALL)))
    first = model.decide(scenario="two-tools")
    question = "What is the weather in Paris?"
    for number in range(1, len(first._compute_snapshot().conversation.decisions) + 1):
        plain = first.decision(number)
        changed = plain.edit_system("Be brief.").ablate("L25.MLP") if number == 1 else plain.ablate("L25.MLP")
        rows = changed.check([question])._verdict.rows
        gaps = [plain.gap, changed.baseline_gap, changed.gap][:: 1 if number == 1 else 2]
        assert [row[0].written.gap for row in rows] == pytest.approx(gaps, abs=1e-3)
    with pytest.raises(UserError, match="belongs to this question"):
        first.ablate(f"@{len(first.tokens) - 8}").check([question])
    result = model.check({label: [text] for text, label in FEW.items()}, scenario="support")
    assert result.to_pandas().shape[0] == result.margins.values.shape[0] == 4


async def test_the_app_checks_a_file_and_opens_a_row(tmp_path):
    app = create_live_app(model=tiny.SMALL, scenario=str(SUPPORT), max_tokens=5, ablate=["L25.MLP"])
    async with run_app(app, (80, 24)) as pilot:
        await press_keys(pilot, "Y")
        app.screen.body.value = str(write_table(tmp_path))
        await press_keys(pilot, "enter")
        await press_keys(pilot, "j")
        assert "2 with L25.MLP off" in get_screen_text(app)
        (verdict,) = checks.list_verdicts(app.stage.snapshot)
        question = rank_questions(verdict)[1]
        await press_keys(pilot, "enter")
        snapshot, row = app.stage.snapshot, verdict.rows[1][question]
        assert (app.screen, snapshot.conversation.question) == (app.explorer, row.prompt)
        assert [str(intervention) for intervention in snapshot.run.interventions] == ["L25.MLP off"]
        await press_keys(pilot, "Y")
        assert app.stage.snapshot.state.checks == (verdict.check,)
        assert len(serialize_snapshot(app.stage.snapshot)["tryout"]) == len(FEW)
        await pilot.resize_terminal(160, 48)
        await press_keys(pilot)
        assert "REFUND prompts move by" in get_screen_text(app)
        await press_keys(pilot, "escape", "c")
        assert serialize_snapshot(app.stage.snapshot)["tryout"] is None
        await press_keys(pilot, "+", "enter")
        assert "Steering needs contrast" in get_screen_text(app)


def test_a_cluster_gives_the_same_rows(capsys, tmp_path):
    argv = (write_table(tmp_path), *SMALL, "--scenario", "support", "--ablate", "@5")
    local = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        spread = run_check(capsys, *argv, "--scheduler", cluster.scheduler_address)
    assert list(map(get_generated_options, spread[1]["variants"])) == list(
        map(get_generated_options, run_check(capsys, *argv)[1]["variants"])
    )
