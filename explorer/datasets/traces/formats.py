"""Recognition of the trace formats."""

from collections.abc import Iterator
from typing import Protocol

from explorer.datasets.traces import agentdojo, inspect_log, langfuse, langsmith, otlp, pydantic_ai, tau_bench
from explorer.datasets.traces.record import SHAPE_ERRORS, JsonObject, TraceRecord, describe_shape_error
from explorer.errors import UserError

SUPPORTED_FORMATS = (
    "These formats are read: messages, requests and responses of OpenAI, Anthropic, Gemini, Ollama, Bedrock, "
    "ShareGPT, LangChain and pydantic-ai; `record` logs; OpenTelemetry (OTLP JSON), Langfuse and LangSmith "
    "traces; Inspect logs; tau-bench and AgentDojo runs."
)


class Adapter(Protocol):
    """A module that converts one format. `entry` is an object with snake-case keys."""

    NAME: str

    def matches_format(self, entry: JsonObject) -> bool: ...

    def iter_records(self, entry: JsonObject) -> Iterator[TraceRecord]: ...


_ADAPTERS: tuple[Adapter, ...] = (otlp, langsmith, langfuse, inspect_log, tau_bench, agentdojo, pydantic_ai)


def find_adapter(entry: JsonObject) -> Adapter | None:
    return next((adapter for adapter in _ADAPTERS if adapter.matches_format(entry)), None)


def iter_trace_records(adapter: Adapter, entry: JsonObject) -> Iterator[TraceRecord]:
    """Yield the records of `entry`. An error in its structure is a last record with a `problem`."""
    try:
        yield from adapter.iter_records(entry)
    except UserError as error:
        yield TraceRecord(problem=str(error))
    except SHAPE_ERRORS as error:
        yield TraceRecord(problem=describe_shape_error(adapter.NAME, error))
