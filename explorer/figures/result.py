"""Arrays with labelled axes, for the API and the exports."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from explorer.formatting import escape_text

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PlotKind = Literal["lines", "points", "bars", "heat", "signed heat"]


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    title: str
    quantity: str  # the measured quantity, as the axis label
    values: np.ndarray
    axes: Mapping[str, Sequence[Any]]  # each dimension's name and labels, in order
    shape: PlotKind  # the kind of plot
    drawn: Sequence[str] = ()  # the columns to plot; empty selects all

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.array(self.values))  # a copy, so that the cached array is not modified

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        rows, *columns = (pandas.Index(labels, name=name) for name, labels in self.axes.items())
        return pandas.DataFrame(self.values, rows, columns[0] if columns else [self.quantity])

    def plot(self, axes: "Axes | None" = None) -> "Figure":
        """Draw on `axes`, or else on a new figure that is not registered with pyplot."""
        from explorer.figures.drawing import draw_result

        return draw_result(self, axes)

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.plot().savefig(picture, format="png")
        return picture.getvalue()

    def __repr__(self) -> str:
        sizes = " × ".join(f"{name} ({len(labels):,})" for name, labels in self.axes.items())
        return f"<{escape_text(self.title)}: {self.quantity} by {sizes}>"


def format_token_labels(pieces: Sequence[str], start: int = 0) -> list[str]:
    return [f"{index} {piece}" for index, piece in enumerate(pieces, start)]
