"""The highest rate that a machine allows for a model and a workload."""

import mmap
import random

from benchmarks.ceilings import Ceilings
from benchmarks.workloads import Workload
from outlast import EngineArgs
from outlast.api.resolving import settings
from outlast.common.ipc.progress import ProgressPage
from outlast.models.decoder import parts_of
from outlast.models.layers.blocks import Attention
from outlast.models.layers.latent import LatentAttention
from outlast.models.registry import describe
from outlast.worker.loading import loader


def _attended_width(attention: Attention) -> float:
    """The mean size of all heads' keys and values. In latent attention, each head works on the whole latent vector."""
    if isinstance(attention, LatentAttention) and (absorbed := attention.latents.up.absorbed):
        return absorbed.heads * (attention.cache.key_dim + attention.cache.head_dim) / 2
    return attention.output.inputs


class Limits:
    def __init__(self, args: EngineArgs) -> None:
        config, progress = settings.resolve(args).worker, ProgressPage(mmap.mmap(-1, 64))
        _, self.model = describe(config.model)
        self._attentions = [each.attention for each in self.model.layers if isinstance(each.attention, Attention)]
        reader = loader.create_reader(config, self.model, progress, lambda share: None)
        read = [*self.model.active_matrices(), self.model.head]
        self._weight_bytes = loader.create_backend(config, progress, -1, -1).weight_bytes(read, reader)
        self.cache_bits = config.cache_bits
        self._multiplies_words = not (config.quantization or reader.segments(read[0])[0].quantized)

    def rate(self, workload: Workload, counts: str, machine: Ceilings) -> float:
        """One stream decodes at the read rate. All else goes at the integer rate."""
        if workload.streams == 1 and counts == "output":
            context = workload.prompt_tokens[0]
            specs = (each.cache for each in self._attentions)
            cells = sum(spec.token_values * min(context, spec.window or context) for spec in specs)
            return machine.read / (self._weight_bytes + cells * self.cache_bits / 8)
        jobs = workload.jobs(random.Random())
        counted = sum(len(prompt) if counts == "prompt" else output for prompt, output in jobs)
        return counted / sum(self.seconds(workload, machine).values())

    def seconds(self, workload: Workload, machine: Ceilings) -> dict[str, float]:
        """The least time for the matmuls' and attention's arithmetic, with a shared prefix computed once."""
        jobs, shared = workload.jobs(random.Random()), workload.shared_tokens
        spans = [range(shared), *(range(shared, len(prompt) + output - 1) for prompt, output in jobs)]
        active, last = self.model.active_matrices(), set(parts_of(self.model.layers[-1].mlp))
        deferred = sum(matrix.size for matrix in active if matrix in last)  # only rows that need logits run these
        products = sum(map(len, spans)) * (sum(matrix.size for matrix in active) - deferred)
        products += sum(output for _, output in jobs) * (self.model.head.size + deferred)
        seen = [position + 1 for span in spans for position in span]
        pairs = sum(
            _attended_width(each) * sum(min(keys, each.cache.window or keys) for keys in seen)
            for each in self._attentions
        )
        rate = machine.int16 if self._multiplies_words else machine.int8
        return {"products": 2 * products / rate, "attention": 4 * pairs / machine.int16}
