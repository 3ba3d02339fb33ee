"""Every causal decoder that transformers registers, as a tiny random model, against plain hooks.

    python -m tests.scripts.census [TYPE ...]

It exits 1 if any gives a wrong figure or a traceback, or if under 80% equal plain hooks.
"""

import sys
import traceback
import warnings
from collections import Counter
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from explorer.core.model import ModelSpec
from explorer.core.units import KINDS, Kind
from explorer.errors import UserError
from explorer.model.interventions.path_rows import find_non_unit_branches
from explorer.model.loading import loader
from tests.support import comparison, shrunk_models
from tests.support.hooked_model import IDS, HookedModel

INCREMENTAL, SLOWER, REFUSED, UNBUILT, FAULT = OUTCOMES = (
    "incremental",
    "slower path",
    "refused",
    "cannot be built tiny",
    "FAULT",
)


def check_model_type(kind):
    """One of `OUTCOMES`, and the units found or else the reason."""
    with TemporaryDirectory() as directory:
        try:
            untouched = shrunk_models.build_tiny_model(shrunk_models.build_tiny_config(kind))
            untouched(input_ids=torch.tensor([IDS]), use_cache=False)
            shrunk_models.save_model(untouched, directory)
        except Exception as error:
            return UNBUILT, _format_error(error)
        try:
            loaded = loader.load_model(ModelSpec(directory, device="cpu"), lambda _: None)
        except UserError as error:
            return REFUSED, _format_error(error).replace(directory, "It").removesuffix(" Choose another model.")
        try:
            reference = _build_reference(loaded, directory)
            pushes = comparison.compare_with_reference(loaded, reference)
        except Exception as error:
            traceback.print_exc()
            return FAULT, _format_error(error)
    kinds = " ".join(kind for kind in KINDS if len(loaded.info.layout.get_rows([kind])))
    return INCREMENTAL if loaded.executor.is_incremental else SLOWER, kinds + ("" if pushes else "; no direct pushes")


def _build_reference(loaded, directory):
    """A second copy, with hooks on the modules that the product found in the first."""
    model, points = loaded.structure.model, loaded.structure.points
    copy = type(model).from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    paths = {module: path for path, module in model.named_modules()}
    heads = {layer: point.count for (layer, kind), point in points.items() if kind is Kind.HEAD}
    names = {site: paths[point.source] for site, point in points.items()}
    partners = {site: paths[point.partner] for site, point in points.items() if point.partner}
    hooked = HookedModel(copy, names, heads, partners)
    if not loaded.structure.dataflow.extra_mixer_layers:
        hooked.unnamed = {paths[item]: layers for item, layers in find_non_unit_branches(loaded.structure).items()}
    return hooked


def _format_error(error):
    return " ".join(str(error).split())[:200] or type(error).__name__


def main(kinds):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # more only slow down models this small
    counts = Counter()
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome, detail = check_model_type(kind)
        counts[outcome] += 1
        print(f"{kind:26}{outcome:22}{detail}", flush=True)
    built, equal = counts.total() - counts[UNBUILT], counts[INCREMENTAL] + counts[SLOWER]
    print("\n" + ", ".join(f"{name}: {counts[name]}" for name in OUTCOMES))
    print(f"{equal} of the {built} that can be built equal plain hooks")
    return int(counts[FAULT] > 0 or equal < 0.8 * built)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
