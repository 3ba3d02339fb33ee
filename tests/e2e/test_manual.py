"""The manual's walk-throughs and key tables, against the real app."""

import re
import shlex
import subprocess
from pathlib import Path

import openai
import pytest
from aiohttp import web

from explorer import cli
from explorer.workspace.arguments import Arguments
from tests.scripts import key_tables
from tests.support.drivers import create_live_app, get_screen_text, press_keys, run_app, run_command, wait_until_idle
from tests.support.recording import build_chat_response, run_recorder, run_upstream

ROOT = Path(__file__).parents[2]
WALKS = (ROOT / "docs/tutorial.md").read_text().split("\n## ")[1:]


def list_commands(page):
    return "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).replace("\\\n", "").splitlines()


async def follow_key_table(page):
    """Start the app with the first command of `page`, and check what each row of its table says is seen."""
    argv = shlex.split(list_commands(page)[0])
    context = cli.explore.make_context(argv[0], argv[1:]).params
    rows = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("|")][2:]
    app = create_live_app(**{k: v for k, v in context.items() if v and hasattr(Arguments, k)})
    async with run_app(app, size=(80, 24)) as pilot:
        await wait_until_idle(pilot, ignore=lambda _: False)
        for keys, seen in rows:
            for key, typed_text in re.findall(r'`(.+?)`|"(.+?)"', keys):
                await press_keys(pilot, key or [typed_text])
            texts = re.findall("`(.+?)`", seen)
            assert all(text in get_screen_text(app) for text in texts), f"{seen}\n{get_screen_text(app)}"
    assert len(rows) >= 3


@pytest.mark.parametrize("walk", WALKS, ids=["newcomer", "developer", "researcher"])
async def test_a_walk_through_shows_what_it_says(walk):
    await follow_key_table(walk)


async def test_a_recorded_call_leads_to_a_cause_a_diff_and_a_passing_check(tmp_path, monkeypatch, capsys):
    introduction, record, why, keep, prove = (ROOT / "docs/agents.md").read_text().split("\n## ")
    system, finding = (re.search(r"```text\n(.*?)```", page, re.S)[1] for page in (introduction, why))
    question, reply = re.findall(r'"(.+?)"', record)
    monkeypatch.chdir(tmp_path)
    Path("system.txt").write_text(system)

    async def answer_request(request):
        return web.json_response(build_chat_response(reply))

    async with run_upstream(answer_request) as origin:
        with run_recorder(f"{origin}/v1", tmp_path / "calls.jsonl") as recorder:
            monkeypatch.setenv("OPENAI_BASE_URL", f"{recorder.origin}/v1")
            messages = [{"role": "system", "content": system.strip()}, {"role": "user", "content": question}]
            async with openai.AsyncOpenAI(api_key="unused", max_retries=0) as client:
                await client.chat.completions.create(model="agent", messages=messages)

    status, output, errors = run_command(capsys, *shlex.split(list_commands(why)[0])[1:])
    assert status == 0 and finding in output, output + errors
    await follow_key_table(keep)
    for command in list_commands(prove):
        program, *argv = shlex.split(command, comments=True)
        is_ours = program == "decision-explorer"
        status, *output = run_command(capsys, *argv) if is_ours else [subprocess.call([program, *argv])]
        assert status == int(command[-1]), (command, output)
    assert "Falcon" not in Path("system.txt").read_text()


def test_the_key_tables_are_the_registrys():
    assert key_tables.render_tables() in key_tables.PAGE.read_text(), "run `make keys`"


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    for page in pages:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {name}#{anchor}"
