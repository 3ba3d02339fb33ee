"""Query execution on a loaded model, behind every transport."""

from explorer.agent.tools import ToolFunctions, load_functions
from explorer.analysis.context import AnalysisContext
from explorer.analysis.query import Query
from explorer.core.events import Emit, ignore_event
from explorer.core.model import ModelSpec
from explorer.model import memory
from explorer.model.kernels.precision import use_exact_arithmetic
from explorer.model.loading.loader import load_model


class EngineCore:
    """Runs queries on one model, which it loads on the first query."""

    def __init__(self, spec: ModelSpec, functions: ToolFunctions | None = None) -> None:
        self.spec, self._functions = spec, functions or {}
        self.context: AnalysisContext | None = None

    def run_query[A](self, query: Query[A], emit: Emit = ignore_event) -> A:
        with memory.report_out_of_memory(query.label, self._free_memory), use_exact_arithmetic():
            if self.context is None:
                functions = {**load_functions(self.spec.functions), **self._functions}
                self.context = AnalysisContext(load_model(self.spec, emit), functions)
            return query.compute_result(self.context, emit)

    def _free_memory(self) -> None:
        if self.context is not None:
            self.context.backend.clear_caches()
