"""Parse steering arguments, and store vectors in safetensors files keyed by unit."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from explorer.core.model import ModelInfo
from explorer.core.runs import Intervention, Interventions, Steer, parse_factor
from explorer.core.targets import Node
from explorer.errors import UserError
from explorer.files import read_bytes, refuse_existing, replace_atomically

VECTOR_SUFFIX = ".safetensors"


def parse_steering(text: str) -> Interventions:
    """Parse UNIT=K or FILE.safetensors=K. K defaults to 1."""
    is_bare = "=" not in text or text.strip().lower().endswith(VECTOR_SUFFIX)
    name, _, factor = (text, "", "1") if is_bare else text.rpartition("=")
    return build_steering(name.strip(), factor)


def build_steering(name: str, factor: str | float) -> Interventions:
    steer = Steer(parse_factor(factor, "steer"))
    if not name.lower().endswith(VECTOR_SUFFIX):
        return (Intervention(Node.from_string(name), steer),)
    vectors = _read_vectors(Path(name)).items()
    return tuple(Intervention(node, steer.replace_fields(values=vector.tobytes())) for node, vector in vectors)


def write_vectors(path: Path, vectors: Mapping[str, np.ndarray], model: ModelInfo) -> None:
    from safetensors.numpy import save

    with replace_atomically(path) as partial:
        partial.write_bytes(save(dict(vectors), {"model": model.public_name}))


def validate_vector_path(path: Path, overwrite: bool = False) -> None:
    if not overwrite:
        refuse_existing(path)
    if path.suffix.lower() != VECTOR_SUFFIX:
        raise UserError(f"End {path} in {VECTOR_SUFFIX}, so that --steer can read it again.")


def _read_vectors(path: Path) -> dict[Node, np.ndarray]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    data = read_bytes(path)
    try:
        tensors = {Node.from_string(name): array for name, array in load(data).items()}
    except (SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{path} holds no float32 tensors ({error}). Save it again.") from error
    except UserError as error:
        raise UserError(f"{path}: each tensor must be named for its unit. {error}") from error
    vectors = {node: array.astype(np.float32).ravel() for node, array in tensors.items()}
    if not vectors or not all(len(array) and np.isfinite(array).all() for array in vectors.values()):
        raise UserError(f"{path} holds no vector, or one that is empty or not finite.")
    return vectors
