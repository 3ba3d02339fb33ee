"""The interface that every analysis implements."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from explorer.analysis.query import Query
from explorer.core.base import Record
from explorer.figures.result import Result

if TYPE_CHECKING:
    from explorer.analysis.subject import Subject

Finding = tuple[str, str]  # a topic and its sentences
JsonObject = dict[str, Any]
RequiredQueries = Iterable[Query[Any] | None]  # None is skipped


class Analysis(Record, frozen=True):
    """An immutable set of parameters. Its methods are pure functions of a subject.

    They never run the model: each reads the results that the subject has, which may be none.
    """

    # The queries that sessions store, by names that must never change.
    query_types: ClassVar[dict[str, type[Query[Any]]]] = {}
    # Whether `run_analysis` first computes `subject.contrast_stats`. The app does so when idle.
    uses_contrast_stats: ClassVar[bool] = False
    runs_in_report: ClassVar[bool] = False  # whether `report` runs it without a flag
    figure_name: ClassVar[str] = ""  # for `export --figure` and the HTML page, if no view draws it

    def get_title(self, subject: "Subject") -> str:
        """Return the title of a view that has no fixed `title`."""
        return ""

    def list_queries(self, subject: "Subject") -> RequiredQueries:
        """Return the queries whose results the other methods read, including computed ones.

        `subject.run`, `subject.lens` and `subject.baseline` are available. The method is called
        again whenever results arrive, so a query may depend on an earlier one's result.
        """
        return ()

    def to_result(self, subject: "Subject") -> Result | None:
        """Return the values with labelled axes, or None if they are not computed."""
        return None

    def to_json(self, subject: "Subject") -> JsonObject:
        """Return this analysis's entries in the JSON export. `subject.decision` is available."""
        return {}

    def list_findings(self, subject: "Subject") -> Iterable[Finding]:
        """Return what the results show. `subject.lens` and `subject.baseline` are available."""
        return ()
