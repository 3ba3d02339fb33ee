"""`check` on an on-call agent, whose calls SmolLM3-3B gets wrong in ways that no label names."""

import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import tiny
from tests.support.drivers import run_command

INPUTS = Path(__file__).parents[1] / "data" / "inputs"
DATE = datetime.date(2027, 1, 9)  # the template prints it


@pytest.mark.parametrize(
    ("name", "quotes"),
    [
        ("oncall-preprod", ['restart_service(service="gateway", env="preprod")', "invalid arguments: env: 'preprod'"]),
        ("oncall-healthy", ['<tools>↵{"name": "get_status", "arguments": {"service": "billing"', "(malformed call: "]),
    ],
)
def test_an_invalid_call_fails_and_is_quoted(smollm3, capsys, monkeypatch, name, quotes):
    monkeypatch.setattr("explorer.engine.core.EngineCore", lambda spec: smollm3._engine.core)
    monkeypatch.setattr(
        "explorer.workspace.arguments.datetime", SimpleNamespace(date=SimpleNamespace(today=lambda: DATE))
    )
    arguments = (INPUTS / f"{name}.json", "--model", tiny.REASONING, "--no-reasoning")
    status, stdout, stderr = run_command(capsys, "check", *arguments)
    stdout = " ".join(stdout.split())  # long quotes are wrapped
    assert status == 1, stderr
    assert "0 of 1 right" in stdout and "Untested" not in stdout
    assert [quote for quote in quotes if quote not in stdout] == []
