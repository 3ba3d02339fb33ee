"""tau-bench's results: a list of episodes, each with its messages under `traj`."""

from collections.abc import Iterator

from explorer.datasets.traces.record import JsonObject, TraceRecord, select_scalars

NAME = "tau-bench"


def matches_format(entry: JsonObject) -> bool:
    return entry.keys() >= {"task_id", "traj"}


def iter_records(entry: JsonObject) -> Iterator[TraceRecord]:
    if not entry["traj"]:
        yield TraceRecord(problem=f"task {entry['task_id']!r:.40} ended in an error, and has no messages.")
        return
    labels = select_scalars(entry, "task_id", "trial", "reward")
    yield TraceRecord({"messages": list(entry["traj"])}, labels=labels, is_episode=True)
