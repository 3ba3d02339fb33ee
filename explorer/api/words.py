"""Attribution of a choice to words, attention edges and sentences of reasoning."""

import os
from pathlib import Path
from typing import Self

from explorer.agent.parsing.segments import get_decision_pieces
from explorer.analysis.attention.knockouts import KnockoutAnalysis
from explorer.analysis.attention.readers import ReadersAnalysis
from explorer.analysis.words import reasoning, removals
from explorer.analysis.words.analysis import WordsAnalysis
from explorer.analysis.words.reasoning import ReasoningAnalysis
from explorer.api.base import ChoiceBase
from explorer.core.targets import QuotedText, TokenSpan
from explorer.errors import require_value
from explorer.export.variant import save_variant
from explorer.figures.result import Result
from explorer.paths import expand_user
from explorer.workspace import edits
from explorer.workspace.flips import start_flip_search


class WordsMixin(ChoiceBase):
    def words(self, *, sweep: bool = False) -> Result:
        """Return the effect of removing each part, down to sentences.

        The words of the strongest sentences are included, or every word if `sweep` is set.
        """
        return self._compute_result(WordsAnalysis("word" if sweep else "sentence"))

    def flip_by_words(self, *, words: bool = False) -> Self:
        """Return a choice without a few parts whose removal flips the decision.

        The parts are sentences or coarser, or single words if `words` is set, and never the
        question. If none are found, the interventions are unchanged.
        """
        return self._apply_action(start_flip_search, removals.build_segment_flip_query(self._compute_lenses(), words))

    def readings(self, layer: int | None = None) -> Result:
        """Return the effect of blocking each head's attention to each token.

        The result is heads × tokens for `layer`, by default the emergence layer.
        """
        return self._compute_result(KnockoutAnalysis(self._validate_layer(layer), exhaustive=True))

    def readers(self, text: str) -> Result:
        """Return every head's attention to `text`, and the effect of blocking it.

        `text` is a quotation or a token range such as "@80-84".
        """
        snapshot = self._compute_lenses()
        pieces = get_decision_pieces(snapshot.conversation, require_value(snapshot.decision))
        is_numbered = text.startswith("@") and text[1:2].isdigit()
        target = TokenSpan.from_string(text[1:]) if is_numbered else QuotedText(text)
        target.validate_target(snapshot.layout, len(pieces))
        analysis = ReadersAnalysis(target if isinstance(target, TokenSpan) else target.find_span(pieces))

        result = analysis.to_result(self._run_analysis(analysis))
        return require_value(result, "This model has no heads, so nothing reads the text.")

    def edit(self, message: int, text: str) -> Self:
        """Replace the text of `messages[message]` with `text`, and score the same reply."""
        return self._apply_result(edits.edit_message(self._compute_lenses(), message, text))

    def save_variant(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a scenario (.toml) or a transcript (.json) without the removed text.

        A .diff file gets a unified diff of the system prompt and the tools.
        """
        save_variant(self._compute_snapshot(), target := expand_user(os.fspath(path)), overwrite)
        return target

    def reasoning(self) -> Result:
        """Return the gap with the reasoning truncated after each sentence, starting empty."""
        require_value(reasoning.list_truncations(self._compute_snapshot()) or None, reasoning.NO_REASONING)
        return self._compute_result(ReasoningAnalysis())
