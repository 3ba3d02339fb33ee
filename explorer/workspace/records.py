"""The user's choices and their undo history, which no model result changes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import field

from explorer.analysis.circuit.queries import CircuitQuery
from explorer.analysis.flip import FlipQuery
from explorer.analysis.generation import ConversationQuery, RerunQuery
from explorer.analysis.query import Query
from explorer.analysis.units.table import Order, Side
from explorer.analysis.why.records import Cause
from explorer.core.base import ArrayRecord, Record
from explorer.core.conversation import ArgumentSelector, Conversation, Decision, Omission
from explorer.core.runs import Contrast, Interventions, Run, TokenIds
from explorer.core.scenario import Pair
from explorer.core.targets import Node, Scope
from explorer.core.units import Unit
from explorer.errors import UserError
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.study.queries import StudyQuery

if TYPE_CHECKING:
    from explorer.workspace.snapshot import Snapshot

UNDO_DEPTH = 1000


class CauseRemoval(Record, frozen=True):
    """What a branch lacks, and the parent's decision whose cause that was."""

    cause: Cause = field(name="cause")
    omissions: tuple[Omission, ...] = field(name="omissions")
    ids: TokenIds = field(name="ids")  # of the decision in the branch
    contrast: Contrast = field(name="contrast")  # the branch, as a contrast for the parent
    decision: int | Decision = field(name="decision")
    argument: ArgumentSelector | None = field(name="argument")


class Branch(Record, frozen=True):
    """A conversation in the tree, identified by the query that generates it."""

    origin: ConversationQuery | RerunQuery = field(name="origin")
    label: str = field(name="label")
    parent: int | None = field(name="parent", default=None)
    # of an edit: the parent's decision, and this one's like it
    before: Decision | None = field(name="before", default=None)
    after: int = field(name="after", default=0)
    removal: CauseRemoval | None = field(name="removal", default=None)


class CircuitIsolation(Record, frozen=True):
    """An isolated circuit: every head outside `nodes` is patched."""

    ids: TokenIds = field(name="ids")
    nodes: tuple[Node, ...] = field(name="nodes")
    # the user's interventions on heads, which are restored with the other heads
    displaced: Interventions = field(name="displaced")


class Relocation(Record, frozen=True):
    """Interventions that wait for an edited conversation to be tokenised."""

    ids: TokenIds = field(name="ids")  # those in which their tokens are numbered
    interventions: Interventions = field(name="interventions")
    # After a follow-up, equal text beyond the common prefix belongs to a new message.
    is_prefix_only: bool = field(name="is_prefix_only", default=False)


class UndoState(Record, frozen=True):
    """The part of the state that undo and redo restore."""

    number: int = field(name="number", default=0)
    parent: int | None = field(name="parent", default=None)  # the number of the previous state
    branch: int = field(name="branch", default=0)
    # one of the conversation's own, or one that the user placed
    decision: int | Decision = field(name="decision", default=0)
    # in the order in which they were made
    interventions: Interventions = field(name="interventions", default=())
    scope: Scope = field(name="scope", default="decision")
    contrast: tuple[str, ...] = field(name="contrast", default=())  # in place of the scenario's
    options: Pair | None = field(name="options", default=None)  # in place of the scenario's
    gap_before_edit: float | None = field(name="gap_before_edit", default=None)
    # the search that found the latest interventions
    flip: FlipQuery | None = field(name="flip", default=None)
    # the query that measures the isolated circuit
    circuit: CircuitQuery | None = field(name="circuit", default=None)
    kept: CircuitIsolation | None = field(name="kept", default=None)
    relocation: Relocation | None = field(name="relocation", default=None)
    # moves `decision` into an argument of the same reply
    argument: ArgumentSelector | None = field(name="argument", default=None)
    # this decision in the conversation without its cause
    cause_contrast: Contrast | None = field(name="cause_contrast", default=None)


class Display(Record, frozen=True, forbid_unknown_fields=False):
    """The screen's settings, which sessions store and `explorer.state` interprets.

    Unknown fields from later releases affect no result and are ignored.
    """

    layer: int | None = field(name="layer", default=None)  # None until the emergence layer is known
    views: dict[str, str] = field(name="views", default_factory=dict)  # by pane
    cursors: dict[str, tuple[int, ...]] = field(name="cursors", default_factory=dict)
    whole_model: bool = field(name="whole_model", default=False)
    order: Order = field(name="order", default="effect")
    side: Side = field(name="side", default="both")
    linear: bool = field(name="linear", default=False)
    sink: bool = field(name="sink", default=False)
    template: bool = field(name="template", default=False)
    described: Unit | None = field(name="described", default=None)


class State(ArrayRecord, frozen=True):
    branches: tuple[Branch, ...]
    current: UndoState = UndoState()
    display: Display = Display()
    past: tuple[UndoState, ...] = ()
    future: tuple[UndoState, ...] = ()  # the next to redo is last
    undo_state_count: int = 1  # including undone ones
    study: StudyQuery | None = None
    checks: tuple[CheckQuery, ...] = ()  # the latest, then the blame for its last variant
    rows: np.ndarray | None = None  # the table's units, which keep their order through toggles
    ranked_by: tuple[object, Run | None, int] | None = None  # listing, run and measurements
    cursor_decision: Decision | None = None  # the decision to which the cursors belong

    @classmethod
    def from_conversation(cls, conversation: Conversation, current: UndoState, display: Display) -> "State":
        branch = Branch(ConversationQuery(opening=conversation), f"ask: {conversation.question}")
        return cls((branch,), current.replace_fields(options=conversation.options), display)

    def push_history(self, **changes: Any) -> "State":
        """Return a state with `changes` applied to `current`, whose old value can be restored."""
        defaults = {"number": self.undo_state_count, "parent": self.current.number, "flip": None, "circuit": None}
        defaults |= {"relocation": None} if "branch" in changes else {}
        defaults |= {"argument": None, "cause_contrast": None} if {"branch", "decision"} & changes.keys() else {}
        past = (*self.past, self.current)[-UNDO_DEPTH:]
        return self.replace_fields(
            current=self.current.replace_fields(**defaults | changes),
            past=past,
            future=(),
            undo_state_count=self.undo_state_count + 1,
        )

    def add_branch(self, origin: ConversationQuery | RerunQuery, label: str) -> tuple["State", int]:
        """Return a state that has a branch for `origin`, and that branch's index."""
        origins = [branch.origin for branch in self.branches]
        if origin in origins:
            return self, origins.index(origin)
        branch = Branch(origin, label, self.current.branch if origins else None)
        return self.replace_fields(branches=(*self.branches, branch)), len(origins)

    def update_current(self, **changes: Any) -> "State":
        """Return a state with `changes` applied to `current`, and no new undo entry."""
        return self.replace_fields(current=self.current.replace_fields(**changes))

    def undo_change(self) -> "State":
        if not self.past:
            raise UserError("There is nothing to undo.")
        return self.replace_fields(current=self.past[-1], past=self.past[:-1], future=(*self.future, self.current))

    def redo_change(self) -> "State":
        if not self.future:
            raise UserError("There is nothing to redo.")
        return self.replace_fields(current=self.future[-1], past=(*self.past, self.current), future=self.future[:-1])

    def update_display(self, **changes: Any) -> "State":
        return self.replace_fields(display=self.display.replace_fields(**changes))

    def set_view(self, pane: str, view: str) -> "State":
        return self.update_display(views=self.display.views | {pane: view})

    def set_cursor(self, cursor: str, *position: int) -> "State":
        return self.update_display(cursors=self.display.cursors | {cursor: position})


@dataclass(frozen=True)
class Job:
    query: Query[Any]
    # The action to apply to the snapshot that is current when the result arrives.
    on_result: Callable[["Snapshot", Any], "ActionResult | None"] = lambda *_: None


@dataclass(frozen=True)
class ActionResult:
    """The return value of an action, which is a pure function of a snapshot."""

    state: State
    caption: str = ""  # of its step in the session; a cursor's move has none
    topic: str = ""  # a run of actions on one topic is a single step
    jobs: tuple[Job, ...] = ()
    message: str = ""
