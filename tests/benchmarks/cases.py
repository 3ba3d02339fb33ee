"""The models and prompts on which every key, command and call is timed."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.benchmarks import large_inputs
from tests.support.drivers import NAMES, TEXT
from tests.support.tiny import DEFAULT, GPT2

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

ON_QUESTIONS = ("`check` of 16 questions", "`study` of the same")

_ASKED = {"contrast": "What is the capital of France?"}


def _build_names_arguments(repeats):
    earlier = f"{TEXT} Mary. " * (repeats - 1)
    swapped = TEXT.replace("John gave", "Mary gave")
    return {"text": earlier + TEXT, "options": NAMES, "contrast": earlier + swapped}


@dataclass(frozen=True)
class Case:
    """The arguments of `load` and of `decide`, given a folder for what must be generated."""

    layers: int
    loading: Callable
    deciding: Callable
    left_out: tuple[str, ...] = ()  # rows

    def build_flags(self, directory, without=()):
        arguments = self.loading(directory) | self.deciding(directory)
        for name, value in ((name, arguments[name]) for name in arguments if name not in without):
            yield f"--{name}"
            yield from value if isinstance(value, tuple) else [value]


CASES = {
    "GPT-2": Case(12, lambda _: {"model": GPT2}, lambda _: _build_names_arguments(1)),
    "default": Case(32, lambda _: {"model": DEFAULT}, lambda _: _ASKED),
    "1.7B": Case(24, lambda _: {"model": LARGER}, lambda _: _ASKED | {"scenario": "calculator-plain"}),
    "4B shape": Case(
        36,
        lambda directory: {"model": large_inputs.build_qwen3_4b_shape(directory / "4b"), "weights": 16},
        lambda _: _build_names_arguments(10),
        ("`circuit`",),  # random weights make no difference for one to carry
    ),
    "4,000 tokens": Case(
        32,
        lambda _: {"model": DEFAULT},
        lambda directory: (
            _ASKED
            | {"messages": large_inputs.write_transcript(directory, 4000), "decision": 4}
            | {"options": ("CALCULATE", "ANSWER")}
        ),
        ON_QUESTIONS,  # which would not use the transcript
    ),
}
