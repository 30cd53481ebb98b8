"""The native kernels for routed experts alone, for a model whose other layers run on another backend."""

from collections.abc import Sequence

from outlast.backends.batch import Floats
from outlast.backends.cpu.ops import EagerOps, LoadedModel
from outlast.backends.protocol import Experts


class RecordedExperts(EagerOps):
    """Records every layer's experts in one program, so that they share its buffers, and runs one at a time."""

    def __init__(self, loaded: LoadedModel, layers: Sequence[Experts], max_rows: int) -> None:
        super().__init__(loaded, None, eager=False)
        self._layers: dict[Experts, tuple[int, list[Floats]]] = {}
        for number, experts in enumerate(layers):
            self._layers[experts] = number, self._record(experts, max_rows)

    def _record(self, experts: Experts, max_rows: int) -> list[Floats]:
        """The handles end with this call, so the next layer gets the same buffers."""
        x, routes = self._new(max_rows, experts.up[0].inputs), self._new(max_rows, 2 * experts.top_k)
        return [each.buffer for each in (x, routes, self.experts(x, routes, experts))]

    def __contains__(self, experts: Experts) -> bool:
        return experts in self._layers

    def inputs(self, experts: Experts) -> list[Floats]:
        """The buffers for a layer's rows and for their routes."""
        return self._layers[experts][1][:2]

    def run(self, experts: Experts, rows: int) -> Floats:
        """The next call may overwrite the result."""
        number, (*_, out) = self._layers[experts]
        self._program.run_only(number, rows)
        return out[:rows]
