"""A finished study."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from explorer.api.arguments import save_session
from explorer.core.model import ModelInfo
from explorer.core.study import Study
from explorer.experiments.study import summary as study_results
from explorer.experiments.study.summary import serialize_study, summarize_study
from explorer.figures.result import Result
from explorer.formatting import escape_text
from explorer.workspace.snapshot import Step

if TYPE_CHECKING:
    import pandas


class StudyResult:
    def __init__(self, study: Study, model: ModelInfo) -> None:
        self._study, self._model = study, model

    @property
    def verdicts(self) -> dict[str, bool | None]:
        """Each question's answer, or None where the prompts are inconclusive."""
        return {verdict.question: verdict.answer for verdict in self._study.verdicts}

    @property
    def consensus(self) -> list[str]:
        return list(map(str, self._study.consensus))

    @property
    def effects(self) -> Result:
        return study_results.build_effect_result(self._study)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a data frame with one row per prompt."""
        import pandas

        return pandas.DataFrame(serialize_study(self._study)["prompts"])

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        return save_session({0: Step.from_study(self._study, self._model)}, path, overwrite)

    def _repr_png_(self) -> bytes:
        return self.effects._repr_png_()

    def __repr__(self) -> str:
        return "\n".join(escape_text(f"{topic} {text}") for topic, text in summarize_study(self._study))
