"""`verify`: recompute a session and report every difference."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from explorer.analysis.query import ModelInfoQuery
from explorer.analysis.result_cache import ResultCache
from explorer.commands.console import ProgressLine
from explorer.controller.resume import resolve_model_spec
from explorer.core.events import Progress
from explorer.core.model import ModelInfo
from explorer.engine.client import EngineClient
from explorer.engine.factory import create_client
from explorer.errors import DownloadRequiredError, UserError
from explorer.formatting import escape_text, format_count
from explorer.registry import QUERY_NAMES
from explorer.session import catalogue
from explorer.session.store import SessionReader
from explorer.session.verification import iter_differences
from explorer.workspace.arguments import Arguments
from explorer.workspace.snapshot import Step


def verify_session(name: str, arguments: Arguments, download: bool) -> bool:
    """Recompute the session and return whether all results match."""
    with closing(SessionReader(catalogue.find_session(name))) as session, ProgressLine() as progress:
        stored = session.read_step(session.length - 1, persistent_only=True).snapshot.model_info
        # Not the stored revision: the point is to notice if the model has moved on.
        spec = resolve_model_spec(stored, arguments.build_model_spec().replace_fields(name=arguments.model or ""))
        spec = spec.replace_fields(revision=arguments.revision, may_download=download)
        engine, cache = create_client(spec), ResultCache()
        try:
            info = engine.run_query(ModelInfoQuery(), progress)
        except DownloadRequiredError as error:
            raise UserError(f"{error} Add --download to fetch it.") from error
        mismatches: dict[str, None] = {}
        for number, step in enumerate(session.iter_steps()):
            progress(Progress("verifying", number, session.length))
            mismatches |= dict.fromkeys(_compare_revisions(step.snapshot.model_info, info))
            step_mismatches = _verify_step(step, info, engine, cache)
            mismatches |= dict.fromkeys(f"step {number + 1} ({step.action}): {text}" for text in step_mismatches)
    for mismatch in mismatches:
        print(escape_text(mismatch))
    verdict = format_count(len(mismatches), "difference") if mismatches else "every figure agrees"
    print(f"{format_count(session.length, 'step')} recomputed: {verdict}.")
    return not mismatches


def _verify_step(step: Step, info: ModelInfo, engine: EngineClient, cache: ResultCache) -> Iterator[str]:
    layout = info.layout
    if step.snapshot.layout != layout:
        yield "it was made with a model of another shape"
        return
    yield from (f"its {name} cannot be read" for name in step.lost)
    for original, result in step.snapshot.results:
        (query, stored), name = (original.prepare_verification(result, layout), QUERY_NAMES[type(original)])
        if (expected := query.to_comparable(stored, layout)) is None:
            continue
        try:
            # Steps share most of their queries.
            if (actual := cache.results.get_result(query)) is None:
                cache.add_result(query, actual := engine.run_query(query))
                query.release_checkpoint(info)
        except UserError as error:
            yield f"its {name} cannot be computed: {error}"
        else:
            yield from islice(iter_differences(name, expected, query.to_comparable(actual, layout), layout), 1)


def _compare_revisions(stored: ModelInfo, loaded: ModelInfo) -> list[str]:
    # Format 1 fingerprinted a folder in another way, so only its figures can tell.
    if stored.revision == loaded.revision or stored.revision.startswith("local-"):
        return []
    return [f"The model's revision has changed, from {stored.revision} to {loaded.revision}."]
