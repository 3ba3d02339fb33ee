"""The specification of a model to load, and metadata of the loaded model."""

from pathlib import PurePath
from typing import Literal

from msgspec import field

from explorer.core.base import Record
from explorer.core.units import Layout

WeightPrecision = Literal["auto", "32", "16"]

ROUNDED_SUFFIX = "(rounded)"  # ends the precision of weights that lost bits in loading


class ModelSpec(Record, frozen=True):
    """Loading options from the command line.

    A session file supplies only names, the revision and a chat template.
    """

    name: str
    revision: str | None = None
    device: str = "auto"
    weights: WeightPrecision = "auto"
    trust_remote_code: bool = False
    may_download: bool = True
    functions: tuple[str, ...] = ()  # tools, each NAME=MODULE:FUNCTION
    tokenizer: str | None = None  # in place of the model's own
    chat_template: str | None = None  # Jinja source, in place of the tokenizer's


class ModelInfo(Record, frozen=True):
    name: str = field(name="name")
    # changes with any weight, the adapter, the tokenizer and the template
    revision: str = field(name="revision")
    device: str = field(name="device")
    precision: str = field(name="precision")  # of the weights; arithmetic is always float32
    context_limit: int = field(name="context_limit")
    layout: Layout = field(name="layout")
    versions: tuple[tuple[str, str], ...] = field(name="versions")
    tokenizer: str | None = field(name="tokenizer", default=None)  # if it is not the model's own
    # if false, every run is a full forward pass, which is slower
    is_incremental: bool = field(name="forks", default=True)
    # Jinja source, if it is not the tokenizer's own
    chat_template: str | None = field(name="chat_template", default=None)

    @property
    def is_rounded(self) -> bool:
        return self.precision.endswith(ROUNDED_SUFFIX)

    @property
    def public_name(self) -> str:
        """The name for exported files: an absolute path is reduced to its last component."""
        path = PurePath(self.name)
        return path.name if path.is_absolute() else self.name

    def has_same_weights(self, other: "ModelInfo") -> bool:
        """Return whether results computed with `other` are valid for this model.

        Exact 16-bit weights, the device and the path do not affect results.
        """
        return (self.revision, self.is_rounded) == (other.revision, other.is_rounded)
