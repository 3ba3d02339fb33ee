"""A snapshot as plain data, for `report --json`, `study --json` and the exports."""

import json
from typing import Any

import msgspec

from explorer.analysis.base import JsonObject
from explorer.analysis.server_comparison import describe_differences
from explorer.experiments.check.summary import serialize_check
from explorer.experiments.study.summary import serialize_study
from explorer.state.parameters import list_analyses, list_findings
from explorer.workspace.checks import list_verdicts
from explorer.workspace.conversations import get_rerun
from explorer.workspace.snapshot import Snapshot


def to_json(data: Any) -> str:
    """Serialize `data` with NaN as null, in ASCII so no control code reaches a terminal."""
    plain = msgspec.json.decode(msgspec.json.encode(data, enc_hook=lambda array: array.tolist()))
    return json.dumps(plain)


def serialize_snapshot(snapshot: Snapshot) -> JsonObject:
    model, conversation, decision = snapshot.model_info, snapshot.conversation, snapshot.decision
    data: JsonObject = {
        "model": model.name,
        "revision": model.revision,
        "precision": model.precision,
        "versions": dict(model.versions),
        "messages": conversation.messages,
        "stop": conversation.stop,
        "remarks": (*describe_differences(snapshot), *conversation.remarks),
    }
    if snapshot.study:
        data["study"] = serialize_study(snapshot.study)
    if check_verdicts := list_verdicts(snapshot):
        data["check"] = serialize_check(*check_verdicts)
    if decision is None:
        return data
    for analysis in list_analyses(snapshot):
        data |= analysis.to_json(snapshot)
    rerun = get_rerun(snapshot)
    return data | {"findings": dict(list_findings(snapshot)), "rerun": rerun and rerun.messages[rerun.fork_index :]}
