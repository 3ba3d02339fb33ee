"""Continuing a stored session live."""

from explorer.controller.journal import Journal
from explorer.controller.live import LiveExploration
from explorer.core.model import ModelInfo, ModelSpec
from explorer.session import catalogue
from explorer.session.autosave import Autosave
from explorer.session.recall import restore_snapshot
from explorer.session.store import SessionReader
from explorer.views import registry


def resolve_model_spec(stored: ModelInfo, requested: ModelSpec) -> ModelSpec:
    """Return the spec of the `stored` model, unless `requested` names another.

    A session file can enable neither remote code nor downloads.
    """
    weights = "16" if stored.is_rounded and requested.weights == "auto" else requested.weights
    spec = requested.replace_fields(weights=weights, tokenizer=requested.tokenizer or stored.tokenizer)
    spec = spec.replace_fields(chat_template=requested.chat_template or stored.chat_template)
    if requested.name:
        return spec
    return spec.replace_fields(name=stored.name, revision=requested.revision or stored.revision, may_download=False)


def resume_session(
    session: SessionReader, requested: ModelSpec, step: int | None = None
) -> tuple[LiveExploration, Autosave]:
    """Resume `session` from its end in the same file, or from `step` in a new file."""
    number = session.length - 1 if step is None else step
    restored = registry.restore_snapshot(session.read_step(number).snapshot)
    snapshot = restore_snapshot(session, number, restored).with_fallbacks(restored)
    autosave = Autosave.open_for_append(session) if step is None else None
    autosave = autosave or Autosave(catalogue.generate_session_path(), (session.path, number + 1))
    return LiveExploration(
        resolve_model_spec(restored.model_info, requested), snapshot, Journal(autosave.queue_step, number + 1)
    ), autosave
