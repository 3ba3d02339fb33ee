"""Segment ablation, ordered to find the largest effects first.

A removal recomputes the tokens after it, so cost is counted in passes over the whole text. Segments
are measured from coarse to fine, starting inside those with the largest effect. In a long text that
would take dozens of passes to reach one sentence, so a bisection first searches for the strongest
sentence.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec import field

from explorer.analysis.query import Priority, ScoredQuery
from explorer.analysis.words.ablation import TokenAblationQuery, restrict_to_measured
from explorer.core.base import ArrayRecord
from explorer.core.events import Emit, Progress, QueryResult, ignore_event
from explorer.core.runs import Intervention, is_flip
from explorer.core.targets import TokenSpan
from explorer.core.units import Layout

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_BISECTION_THRESHOLD = 36  # sentences
_TAIL_FRACTION = 0.05  # of the text: sentences there cost next to nothing
_BISECTION_PASSES, _COARSE_PASSES, _WORD_PASSES, _BATCH_PASSES = 14, 48, 16, 2  # passes


class SegmentEffects(ArrayRecord, frozen=True):
    effects: np.ndarray = field(name="effects")  # NaN for the parts that were not reached
    finished: bool = field(name="finished")


class SegmentAblationQuery(ScoredQuery[SegmentEffects], frozen=True):
    label = "removing parts"
    default_priority = Priority.LONG_JOB
    persistent = True
    passages: tuple[TokenSpan, ...] = field(name="passages")
    parents: tuple[int, ...] = field(name="parents")  # -1 for the coarsest
    is_word: tuple[bool, ...] = field(name="is_word")
    question: TokenSpan | None = field(name="question")
    brief: bool = field(name="brief", default=False)  # only in sessions of release 0.2
    known: bytes = field(name="known", default=b"")  # float32: an unfinished result to go on from

    def make_ablation_query(self, indices: Iterable[int] | None = None) -> TokenAblationQuery:
        spans = self.passages if indices is None else (self.passages[index] for index in indices)
        return TokenAblationQuery.from_targets(self.run, self.scored, spans)

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> SegmentEffects:
        search = _SegmentSearch(self, context, emit)
        if len(search.sentences) > _BISECTION_THRESHOLD:
            search.bisect_sentences()
        search.measure_hierarchy()
        search.measure_words()
        return SegmentEffects(search.effects, True)

    def is_valid_result(self, result: SegmentEffects, layout: Layout) -> bool:
        return self.make_ablation_query().is_valid_result(result.effects, layout) and (
            len(result.effects) == len(self.passages) == len(self.parents) == len(self.is_word)
        )

    def is_complete(self, result: SegmentEffects) -> bool:
        return result.finished

    def resume_from(self, earlier: SegmentEffects) -> Self:
        return self.replace_fields(known=earlier.effects.astype(np.float32).tobytes())

    def prepare_verification(self, stored: SegmentEffects, layout: Layout) -> tuple[Any, Any]:
        return restrict_to_measured(self.make_ablation_query(), stored.effects, layout)


class _SegmentSearch:
    def __init__(self, query: SegmentAblationQuery, context: "AnalysisContext", emit: Emit) -> None:
        self._query, self._context, self._emit = query, context, emit
        self.effects = np.full(len(query.passages), np.nan, np.float32)
        if query.known:
            self.effects[:] = np.frombuffer(query.known, np.float32)
        self._costs = query.make_ablation_query().get_costs(context.layout) / len(query.run.ids)
        self._inner: dict[int, list[int]] = defaultdict(list)
        self._words: dict[int, list[int]] = defaultdict(list)
        for index, parent in enumerate(query.parents):
            (self._words if query.is_word[index] else self._inner)[parent].append(index)
        coarse = [index for index, is_word in enumerate(query.is_word) if not is_word]
        self.sentences = [index for index in coarse if index not in self._inner]
        self._planned = min(_COARSE_PASSES, self._costs[coarse].sum()) + _WORD_PASSES

    def bisect_sentences(self) -> None:
        """Search for the strongest sentence by best-first bisection.

        Only the later half of a group is removed, which is cheaper. The rest of the group's effect
        is attributed to the earlier half.
        """
        query, backend = self._query, self._context.backend
        late = [
            index
            for index in self.sentences
            if self._costs[index] <= _TAIL_FRACTION or self._is_in_short_question(index)
        ]
        rest = sorted(set(self.sentences) - set(late))
        self._measure_segments(late[-8:])
        if not rest:
            return
        gap, guess = backend.compute_gap(query.run, query.scored), self._guess_strongest(rest)
        self._measure_segments([guess])
        if is_flip(gap, gap + self.effects[guess]):
            return
        total_effect = self._measure_joint_removal(rest)
        # A sentence that decides is worth at least the gap.
        target_effect = max(total_effect, -gap, key=abs)
        heap, spent = [(-abs(target_effect), rest, target_effect)], 0.0
        while heap and spent < _BISECTION_PASSES:
            size, group, effect = heapq.heappop(heap)
            spent += self._costs[group[-1]]
            if len(group) == 1:
                self._measure_segments(group)
                if abs(self.effects[group[0]]) > -size / 2:
                    return
                continue
            earlier, later = group[: len(group) // 2], group[len(group) // 2 :]
            measured = self._measure_joint_removal(later)
            heapq.heappush(heap, (-abs(measured), later, measured))
            heapq.heappush(heap, (-abs(effect - measured), earlier, effect - measured))

    def measure_hierarchy(self) -> None:
        heap = [(-np.inf, self._costs[index], index) for index in self._inner[-1]]
        heapq.heapify(heap)
        spent = 0.0
        while heap and spent < _COARSE_PASSES:
            batch: list[int] = []
            while heap and self._costs[batch].sum() < _BATCH_PASSES:
                batch.append(heapq.heappop(heap)[-1])
            self._measure_segments(batch)
            spent += self._costs[batch].sum()
            for parent in batch:
                for index in self._inner.get(parent, ()):
                    heapq.heappush(heap, (-abs(self.effects[parent]), self._costs[index], index))

    def measure_words(self) -> None:
        measured = (index for index in self._words if index >= 0 and not np.isnan(self.effects[index]))
        strongest = sorted(measured, key=lambda index: -abs(self.effects[index]))
        words = np.array([index for parent in (-1, *strongest) for index in self._words[parent]], int)
        spent = np.cumsum(self._costs[words])
        for first in range(0, _WORD_PASSES, _BATCH_PASSES):
            self._measure_segments(words[(first < spent) & (spent <= first + _BATCH_PASSES)].tolist())

    def _is_in_short_question(self, index: int) -> bool:
        """Return whether segment `index` starts within a short question.

        Such a question always has a large effect, and would dominate the bisection.
        """
        question, length = self._query.question, len(self._query.run.ids)
        if question is None or len(question.positions) > _TAIL_FRACTION * length:
            return False
        return self._query.passages[index].first in question.positions

    def _guess_strongest(self, sentences: Sequence[int]) -> int:
        """Return the sentence with the largest estimated knockout effect, as a cheap guess."""
        query = self._query
        by_token = sum(
            scores.sum(0) for scores in self._context.backend.estimate_knockout_effects(query.run, query.scored)
        )
        sums = np.cumsum(np.r_[0, 0, np.asarray(by_token)[1:]])  # the first token is a sink

        def get_magnitude(index: int) -> float:
            return float(abs(sums[query.passages[index].last + 1] - sums[query.passages[index].first]))

        return max(sentences, key=get_magnitude)

    def _measure_joint_removal(self, sentences: Sequence[int]) -> float:
        query = self._query
        if len(sentences) == 1:
            self._measure_segments(sentences)
            return float(self.effects[sentences[0]])
        removed = tuple(Intervention(query.passages[index]) for index in sentences)
        return float(self._context.measure_effects(query.run, query.scored, [removed])[0])

    def _measure_segments(self, indices: Sequence[int]) -> None:
        if missing := [index for index in indices if np.isnan(self.effects[index])]:
            self.effects[missing] = self._query.make_ablation_query(missing).compute_result(self._context, ignore_event)
            self._emit(QueryResult(SegmentEffects(self.effects.copy(), False)))
            done = float(self._costs[~np.isnan(self.effects)].sum())
            self._emit(Progress(self._query.label, done, min(self._planned, self._costs.sum())))
