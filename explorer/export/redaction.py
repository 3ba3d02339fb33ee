"""Removing local paths from a snapshot before it is exported."""

from collections.abc import Mapping
from typing import Any

from explorer.analysis.result_cache import ResultMap
from explorer.experiments.check.queries import CheckQuery
from explorer.paths import shorten_paths
from explorer.workspace.snapshot import Snapshot


def redact_paths(snapshot: Snapshot) -> Snapshot:
    """Shorten the paths that name the model and a check's variants. Prompts stay as they are."""
    model, checks = snapshot.model_info, snapshot.state.checks
    snapshot = snapshot.replace_fields(model=model.replace_fields(name=model.public_name))
    if not checks:
        return snapshot
    # The names of the other variants, and of blame's, begin with one of these.
    base_names = [variant.name for variant in checks[0].variants if not variant.interventions]
    short_names = dict(zip(base_names, shorten_paths(base_names), strict=True))
    renamed: dict[Any, CheckQuery] = {check: _rename_variants(check, short_names) for check in checks}
    return snapshot.replace_fields(
        state=snapshot.state.replace_fields(checks=tuple(renamed[check] for check in checks)),
        results=ResultMap((renamed.get(query, query), result) for query, result in snapshot.results),
    )


def _rename_variants(check: CheckQuery, short_names: Mapping[str, str]) -> CheckQuery:
    prefixes = sorted(short_names, key=len, reverse=True)

    def shorten_name(name: str) -> str:
        prefix = next(filter(name.startswith, prefixes), None)
        return name if prefix is None else short_names[prefix] + name.removeprefix(prefix)

    variants = (variant.replace_fields(name=shorten_name(variant.name)) for variant in check.variants)
    return check.replace_fields(variants=tuple(variants))
