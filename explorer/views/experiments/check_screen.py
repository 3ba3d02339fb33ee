"""The check's one pane: what each variant writes for each question, and the blame."""

from typing import ClassVar

from explorer.analysis.base import Analysis
from explorer.experiments.check import summary
from explorer.experiments.check.analysis import BlameAnalysis
from explorer.experiments.check.verdicts import CheckVerdict
from explorer.formatting import escape_text, format_signed, quote_text
from explorer.state.questions import open_question
from explorer.views.experiments.check_rows import CheckTable
from explorer.views.view import Frame
from explorer.workspace import checks
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


class QuestionsView(CheckTable):
    name = "questions"
    title = "Check · the option that each variant writes"
    flex_column, retry_actions = 1, ("try", "try")
    meaning = (
        "Each variant writes its reply to each question as far as its option. Fixed: wrong in the "
        "first variant and right in the last. Broken: the reverse, or changed where nothing is "
        "expected. The margin is the last variant's lead, in log-probability, over the closest "
        "rival: a small one is a close call."
    )
    keys = "select sweep ask view try"
    labels: ClassVar = {"select": "open", "sweep": "blame", "ask": "file of questions", "try": "back"}

    def get_analysis(self, snapshot: Snapshot) -> Analysis:
        return checks.get_check_analysis(snapshot)

    def get_verdict(self, snapshot: Snapshot) -> CheckVerdict | None:
        return next(iter(checks.list_verdicts(snapshot)), None)

    def count_rows(self, verdict: CheckVerdict) -> int:
        return len(verdict.check.questions)

    def format_summary(self, verdict: CheckVerdict) -> list[str]:
        lines = [
            f"{number} {escape_text(text)}" for number, (_, text) in enumerate(summary.summarize_variants(verdict), 1)
        ]
        return lines + [f"Untested: {escape_text(text)}" for text in summary.summarize_untested(verdict)]

    def build_table(self, verdict: CheckVerdict, rows: range) -> list[list[str]]:
        return summary.build_question_table(verdict, summary.rank_questions(verdict)[rows.start : rows.stop])

    def format_detail(self, verdict: CheckVerdict, row: int) -> list[str]:
        question = summary.rank_questions(verdict)[row]
        pair, text = verdict.check.questions[question].options, verdict.rows[0][question].title
        for number, reason in list(summary.explain_wrong_replies(verdict, question))[-1:]:
            return [escape_text(f"{number} writes {reason}")]
        if pair is None or any(rows[question].written.reply_start for rows in verdict.rows):
            # The columns may be cut.
            cells = summary.build_question_table(verdict, [question])[1][3:-1]
            return [escape_text(text), f"Writes {escape_text(' → '.join(cells))}"]
        gaps = (rows[question].written.gap for rows in verdict.rows)
        listed = " → ".join("no decision" if gap is None else format_signed(gap) for gap in gaps)
        return [escape_text(text), f"Gap of {' over '.join(map(quote_text, pair))}: {listed}"]

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        if (verdict := self.get_verdict(snapshot)) is None:
            return None
        question = summary.rank_questions(verdict)[self.get_cursor(snapshot, verdict)]
        return open_question(snapshot, verdict, question, -1)


class BlameView(CheckTable):
    name = "blame"
    flex_column, retry_actions = 4, ("sweep",)
    meaning = (
        "Each part of the prompt that the questions share is removed in turn, and all are "
        "asked again. It fixes those that were wrong and become right, and breaks the reverse."
    )
    keys = "select view try sweep"
    labels: ClassVar = {"select": "strike it out", "view": "questions", "try": "back", "sweep": "blame"}

    def is_available(self, snapshot: Snapshot) -> bool:
        return len(snapshot.state.checks) > 1

    def get_analysis(self, snapshot: Snapshot) -> Analysis:
        return BlameAnalysis(next(iter(snapshot.state.checks[1:]), None))

    def get_title(self, snapshot: Snapshot) -> str:
        done, parts = self._get_progress(snapshot)
        if done < parts:
            return f"Blame · {done} of {parts} parts so far"
        return "Blame · the questions that removing each part fixes and breaks"

    def _get_progress(self, snapshot: Snapshot) -> tuple[int, int]:
        verdict = self.get_verdict(snapshot)
        return self.count_rows(verdict) if verdict else 0, len(snapshot.state.checks[-1].variants) - 1

    def get_verdict(self, snapshot: Snapshot) -> CheckVerdict | None:
        blame = checks.get_partial_blame(snapshot)
        return blame if blame and summary.rank_removals(blame) else None

    def count_rows(self, verdict: CheckVerdict) -> int:
        return len(summary.rank_removals(verdict))

    def format_summary(self, verdict: CheckVerdict) -> list[str]:
        _, text = next(summary.summarize_check(verdict))
        return [f"Counted against this variant, {escape_text(text)}"]

    def build_table(self, verdict: CheckVerdict, rows: range) -> list[list[str]]:
        heading, *body = summary.build_blame_table(verdict)
        return [heading, *body[rows.start : rows.stop]]

    def format_detail(self, verdict: CheckVerdict, row: int) -> list[str]:
        part, fixed, _ = summary.rank_removals(verdict)[row]
        prompts = " ".join(escape_text(verdict.rows[0][index].title) for index in fixed)
        return [escape_text(part.text), f"Fixes: {prompts or 'nothing'}"]

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        if (verdict := self.get_verdict(snapshot)) is None:
            return None
        part, fixed, broken = summary.rank_removals(verdict)[self.get_cursor(snapshot, verdict)]
        variant = [candidate.removed for candidate in verdict.check.variants].index(part)
        return open_question(snapshot, verdict, (*fixed, *broken, 0)[0], variant)
