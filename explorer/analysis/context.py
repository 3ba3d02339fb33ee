"""A loaded model and the services that queries use to compute their results."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np

from explorer.agent.loop import Agent
from explorer.agent.options import make_empty_decision
from explorer.agent.templates.reasoning_closure import repair_closing
from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from explorer.agent.tools import ToolFunctions
from explorer.analysis.why.prober import Prober
from explorer.core.conversation import Decision
from explorer.core.runs import Contrast, Interventions, Metric, Run, TokenIds
from explorer.core.scenario import Message, Prompt, Scenario
from explorer.errors import UserError
from explorer.model.backend import Backend
from explorer.model.interventions.hook_dispatch import pause, use_pause_callback
from explorer.model.loading.loader import LoadedModel

_DECISION_CACHE_SIZE = 512
_HINT_TOKENS = 8
_EMPTY_RUN = Run(())


class AnalysisContext:
    def __init__(self, model: LoadedModel, functions: ToolFunctions) -> None:
        self.info, self.layout = model.info, model.info.layout
        self.tokens = TokenCodec(model.tokenizer, model.stop_ids)
        self.template = Template(self.tokens, self.info.context_limit)
        self.backend = Backend(model, self.get_contrast_ids, partial(repair_closing, self.template))
        self.first_decision = lru_cache(_DECISION_CACHE_SIZE)(self._find_first_decision)
        self._first_argument = lru_cache(_DECISION_CACHE_SIZE)(self._find_first_argument)
        self._next = lru_cache(4)(lambda run, ids: next(self._iter_logprobs(run, ids, len(ids) - 1)))
        self.get_prober = lru_cache(4)(partial(Prober, self))
        self.functions = functions
        self._last_opening: Sequence[int] = ()

    def create_agent(self, scenario: Scenario, run: Run = _EMPTY_RUN) -> Agent:
        """Return an agent that generates under the interventions of `run`."""

        def generate_tokens(context: Sequence[int], limit: int) -> Iterator[list[int]]:
            # A reply often begins as the last one did, and a guess costs almost nothing.
            hint, opening = self._last_opening, list[int]()
            for tokens in self.backend.generate_tokens(run, context, limit, hint, scenario.temperature, scenario.seed):
                opening += tokens
                self._last_opening = opening[:_HINT_TOKENS]
                yield tokens

        return Agent(self.template, generate_tokens, self.functions, self.compute_logprob)

    def compute_logprob(self, context: Sequence[int], ending: Sequence[int], run: Run = _EMPTY_RUN) -> float:
        ids = (*context, *ending[:-1])
        if len(ids) > self.info.context_limit:
            raise self.template.make_length_error(f"{len(ids):,} tokens with an option")
        rows: Iterable[np.ndarray] = (
            [self._next(run, ids)] if len(ending) == 1 else self._iter_logprobs(run, ids, len(context) - 1)
        )
        return float(sum(row[token] for row, token in zip(rows, ending, strict=True)))

    def measure_effects(self, run: Run, scored: Metric, variants: Sequence[Interventions]) -> np.ndarray:
        effects = np.empty(len(variants), np.float32)
        for indices, values in self.backend.measure_effects(run, scored, variants):
            effects[indices] = values
        return effects

    def iter_contrast_decisions(self, contrast: Contrast) -> Iterator[Decision | None]:
        if contrast.ids:
            yield make_empty_decision(contrast.ids, 0, len(contrast.ids))
            return
        for text in contrast.prompts:
            prompt = Prompt(text, contrast.scenario, None if contrast.argument else contrast.options)
            if not contrast.argument:
                yield self.first_decision(prompt, contrast.preamble)
            elif decision := self._first_argument(prompt, contrast.preamble, contrast.argument):
                yield decision.replace_fields(ids=decision.ids[: decision.position] + contrast.shared)
            else:
                yield None

    @contextmanager
    def limit_time(self, seconds: float | None) -> Iterator[None]:
        """Raise `TimeoutError` at the first matrix product after `seconds`."""
        deadline, yield_control = math.inf if seconds is None else time.monotonic() + seconds, pause.get()

        def check_deadline() -> None:
            yield_control()
            if time.monotonic() > deadline:
                raise TimeoutError

        with use_pause_callback(check_deadline):
            yield

    def _iter_logprobs(self, run: Run, ids: TokenIds, first: int) -> Iterator[np.ndarray]:
        return (row for chunk in self.backend.compute_logprobs(run, ids, first) for row in chunk)

    def get_contrast_ids(self, contrast: Contrast) -> tuple[TokenIds, ...]:
        if sequences := tuple(decision.ids for decision in self.iter_contrast_decisions(contrast) if decision):
            return sequences
        raise UserError("No contrast prompt reaches a decision. Give others.")

    def _find_first_argument(self, prompt: Prompt, preamble: tuple[Message, ...], name: str) -> Decision | None:
        return self.create_agent(prompt.scenario).find_first_argument(prompt, preamble, name)

    def _find_first_decision(self, prompt: Prompt, preamble: tuple[Message, ...]) -> Decision | None:
        return self.create_agent(prompt.scenario).find_first_decision(prompt, preamble)
