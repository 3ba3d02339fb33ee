"""The `View` base class: it selects an analysis, draws its results and handles input.

A view holds no state. Its cursor is in the display, and every method is a pure function.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from rich.style import Style

from explorer.analysis.base import Analysis, RequiredQueries
from explorer.analysis.effects import EffectsQuery
from explorer.analysis.flip import FlipQuery, build_flip_query
from explorer.analysis.query import Query
from explorer.analysis.units import measurements
from explorer.core.targets import InterventionTarget, Node
from explorer.core.units import KINDS, Unit
from explorer.errors import UserError
from explorer.keys import get_key
from explorer.views.rendering.lines import Line, flatten_line
from explorer.views.rendering.themes import Palette
from explorer.workspace import interventions
from explorer.workspace.records import ActionResult, State
from explorer.workspace.snapshot import Snapshot

UNBOUNDED = 10**9  # a move to either end
_DEFAULT_HEIGHT = 16

RenderOutput = list[Line] | str  # or why there is nothing to draw


@dataclass(frozen=True)
class Frame:
    palette: Palette
    width: int
    height: int
    focused: bool = False
    failure: str = ""  # why a required query failed

    @property
    def cursor_style(self) -> Style:
        return self.palette.cursor if self.focused else self.palette.resting_cursor


class View(ABC):
    pane: ClassVar[str]
    name: str
    title: ClassVar[str] = ""  # by default, the analysis's
    analysis: ClassVar[Analysis] = Analysis()  # unless `get_analysis` is overridden
    always_reported: ClassVar[bool] = False
    shared_figure: ClassVar[str] = ""  # the name of a figure that several views have in common
    meaning: ClassVar[str]
    limit: ClassVar[str]  # what the view cannot prove
    keys: ClassVar[str]  # the actions that the footer offers, most useful first
    labels: ClassVar[dict[str, str]] = {}  # footer labels that differ from the default

    def __init__(self, name: str = "") -> None:
        self.name = name or self.name

    @property
    def label(self) -> str:
        """The name shown in the pane's list of views."""
        return self.name

    @property
    def figure_name(self) -> str:
        """The name of its analysis's figure, for `export --figure`."""
        return self.shared_figure or self.name

    def is_available(self, snapshot: Snapshot) -> bool:
        return True

    def get_title(self, snapshot: Snapshot) -> str:
        return self.title or self.get_analysis(snapshot).get_title(snapshot)

    def get_analysis(self, snapshot: Snapshot) -> Analysis:
        """Return the analysis that this view draws, with parameters taken from the display."""
        return self.analysis

    def list_queries(self, snapshot: Snapshot) -> RequiredQueries:
        """Return the queries that this view requires, once the run's lens is available."""
        return self.get_analysis(snapshot).list_queries(snapshot)

    def sync_state(self, snapshot: Snapshot) -> State:
        """Return the state with the updates that this view makes when its results arrive."""
        return snapshot.state

    @abstractmethod
    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        """Return the lines for `frame`, or a message if there is nothing to draw."""

    def render_full(self, snapshot: Snapshot, palette: Palette, width: int) -> RenderOutput:
        """Render with no cursor, at the view's preferred height."""
        return self.render_lines(snapshot, Frame(palette, width, _DEFAULT_HEIGHT))

    def is_reported(self, snapshot: Snapshot) -> bool:
        """Return whether `report` prints this view, provided that it has results."""
        return self.always_reported

    @abstractmethod
    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        """Move the cursor by `across` columns and `down` rows. `UNBOUNDED` moves to an end."""

    def scroll_pages(self, snapshot: Snapshot, frame: Frame, pages: int) -> ActionResult | None:
        return self.move_cursor(snapshot, frame, 0, pages * max(1, frame.height - 2))

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        """Handle a mouse click at column `x` and row `y`."""
        return None

    def is_checkbox(self, frame: Frame, x: int, y: int) -> bool:
        """Return whether a click at (`x`, `y`) also toggles the intervention."""
        return False

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        """Handle the `enter` key."""
        return None

    def get_target(self, snapshot: Snapshot, frame: Frame) -> InterventionTarget:
        """Return the intervention target under the cursor, or raise `UserError`."""
        raise UserError(
            "No unit is under the cursor. "
            f"Press {get_key('units')} for the neurons or {get_key('attention')} for the heads."
        )

    def toggle_target(self, snapshot: Snapshot, frame: Frame) -> ActionResult:
        """Toggle the intervention on the target under the cursor (`space`)."""
        return interventions.toggle_ablation(snapshot, self.get_target(snapshot, frame))

    def get_unit(self, snapshot: Snapshot, frame: Frame) -> Unit:
        target = self.get_target(snapshot, frame)
        if not isinstance(target, Node):
            raise UserError(
                f"{target} is not a unit. "
                f"Press {get_key('units')} for the neurons or {get_key('attention')} for the heads."
            )
        return target.unit

    def plan_measurement(self, snapshot: Snapshot, frame: Frame) -> list[Query[Any]]:
        """Return the queries that measure the target under the cursor (`m`)."""
        return [*measurements.build_unit_queries(snapshot, self.get_unit(snapshot, frame))]

    def plan_sweep(self, snapshot: Snapshot) -> tuple[EffectsQuery, str]:
        """Return the sweep query (`M`) and a description of what it covers."""
        patching, layer = snapshot.display.order == "patched", snapshot.layer
        return measurements.build_sweep_query(snapshot, KINDS, layer, patching), f"L{layer}"

    def plan_flip_search(self, snapshot: Snapshot, patching: bool) -> FlipQuery:
        """Return the flip search query (`f` and `F`)."""
        heads = snapshot.display.views.get("units") == "heads"
        return build_flip_query(snapshot, patching, heads)


def go_to_layer(snapshot: Snapshot, layer: int) -> ActionResult | None:
    if snapshot.model is None or snapshot.display.layer is None:
        return None
    layer = max(0, min(layer, snapshot.layout.layer_count - 1))
    if layer == snapshot.layer:
        return None
    return ActionResult(snapshot.state.update_display(layer=layer), f"layer {layer}", "layer")


def dim_if_stale(snapshot: Snapshot, lines: list[Line], palette: Palette) -> list[Line]:
    return [flatten_line(line, palette.muted) for line in lines] if snapshot.is_stale("lens") else lines
