"""The leader and the followers of a group. Both load their shards alike, and differ in what they do then."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from outlast.backends.batch import Batch
from outlast.backends.protocol import Recording
from outlast.backends.torch.backend import TorchBackend
from outlast.backends.torch.collectives import Collectives, ProcessGroup
from outlast.backends.torch.ops import TorchOps
from outlast.backends.torch.rank_ops import RankOps
from outlast.common import environment
from outlast.common.errors import InvalidInputError
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.worker_config import Adapter, WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.loading.lora import AdapterFiles
from outlast.models.sharding.reader import shard_adapter
from outlast.worker.execution.adapters import AdapterLoader
from outlast.worker.execution.runner import ModelRunner
from outlast.worker.group.links import (
    Adapt,
    Adapted,
    Forward,
    Link,
    Offer,
    YieldingCollectives,
    yielding_to_the_cause,
)
from outlast.worker.loading.identity import joined_identity
from outlast.worker.loading.sizing import Sizes

_IDLE_S = 0.2


class Rank(ABC):
    def __init__(self, config: WorkerConfig, progress: ProgressPage, collectives: Collectives) -> None:
        self._config, self._progress, self._collectives = config, progress, YieldingCollectives(collectives)
        self._links = [Link(fd) for fd in config.group_fds[1:]]
        self._is_in_step = False  # until then, each rank checks its own GPU at its own pace
        self._device = ""

    def attach(self, backend: TorchBackend) -> None:
        self._device = backend.description
        backend.extend_ops(self._ops)

    def _ops(self, own: TorchOps) -> RankOps:
        collectives = self._collectives if self._is_in_step else None
        return RankOps(own, self._config.rank, self._config.ranks, collectives, shares_routes=not self._device)

    def agree_on(self, identity: bytes, verdict: Verdict, sizes: Sizes) -> tuple[bytes, Verdict, Sizes]:
        """Waits until every rank has loaded its weights, and returns what holds for the group."""
        agreed = self._agree(Offer(identity, verdict, sizes.blocks, sizes.state_slots, self._device))
        self._device = agreed.device
        return agreed.identity, agreed.verdict, sizes._replace(blocks=agreed.blocks, state_slots=agreed.state_slots)

    @abstractmethod
    def _agree(self, own: Offer) -> Offer: ...

    @abstractmethod
    def start(self, runner: ModelRunner[Tensor], whole: Decoder, own: Decoder) -> None:
        """From now on, every rank runs each forward pass. A follower stays in this call."""


class Leader(Rank):
    def _agree(self, own: Offer) -> Offer:
        offers: list[Offer] = [own, *(link.receive() for link in self._links)]
        failed = {part: why for each in offers for part, why in each.verdict.failed.items()}
        agreed = Offer(
            joined_identity([each.identity for each in offers]),
            replace(own.verdict, failed=failed, step_bytes=max(each.verdict.step_bytes for each in offers)),
            min(each.blocks for each in offers),
            min(each.state_slots for each in offers),
            own.device if all(each.device == own.device for each in offers) else "",
        )
        for link in self._links:
            link.send(agreed)
        return agreed

    def start(self, runner: ModelRunner[Tensor], whole: Decoder, own: Decoder) -> None:
        self._is_in_step, model_pass = True, runner.model_pass
        model_pass.body = _Announced(model_pass.body, model_pass.batch, self._links)
        runner.adapters = _GroupAdapters(runner, whole, own, self._links)


class Follower(Rank):
    def _agree(self, own: Offer) -> Offer:
        self._links[0].send(own)
        agreed: Offer = self._links[0].receive()
        return agreed

    def start(self, runner: ModelRunner[Tensor], whole: Decoder, own: Decoder) -> NoReturn:
        self._is_in_step, [leader], model_pass = True, self._links, runner.model_pass
        while True:
            if not leader.has_message(_IDLE_S):
                runner.backend.traits.fence()()  # a GPU reports a fault only when asked, and the others may be waiting
            match leader.receive():
                case Forward(extent, buffers):
                    for part, data in zip(model_pass.batch.used(*extent), buffers, strict=True):
                        part[...] = np.frombuffer(data, np.int32).reshape(part.shape)
                    model_pass.body.run(extent[0])
                case Adapt(adapter, slot):
                    try:
                        runner.backend.load_adapter(slot, shard_adapter(AdapterFiles(adapter, whole).read(), own))
                    except InvalidInputError as error:
                        leader.send(Adapted(str(error)))
                    else:
                        leader.send(Adapted())


def join_group(config: WorkerConfig, progress: ProgressPage) -> Rank:
    progress.may_spin = True  # waiting for another rank takes CPU time
    on_gpu = config.backend == "cuda" and not environment.flag("TRITON_INTERPRET")
    with yielding_to_the_cause():
        group = ProcessGroup(config.rank, config.ranks, config.group_fds[0], on_gpu=on_gpu)
    progress.advance()
    return (Follower if config.rank else Leader)(config, progress, group)


class _Announced:
    """A forward pass that first sends its batch to the followers."""

    def __init__(self, body: Recording[Tensor], batch: Batch, links: Sequence[Link]) -> None:
        self._body, self._batch, self._links = body, batch, links

    @property
    def output(self) -> Tensor:
        return self._body.output

    def run(self, rows: int) -> None:
        extent = self._batch.extent(rows)
        message = Forward(extent, [part.tobytes() for part in self._batch.used(*extent)])
        for link in self._links:
            link.send(message)
        self._body.run(rows)


class _GroupAdapters(AdapterLoader):
    def __init__(self, runner: ModelRunner[Any], whole: Decoder, own: Decoder, links: Sequence[Link]) -> None:
        super().__init__(runner.backend, whole)
        self._own, self._links = own, links

    def load(self, adapter: Adapter, slot: int) -> None:
        files = self._checked(adapter)
        for link in self._links:
            link.send(Adapt(adapter, slot))
        try:
            self._backend.load_adapter(slot, shard_adapter(files.read(), self._own))
        finally:
            errors = [link.receive().error for link in self._links]
        if error := next(filter(None, errors), None):
            raise InvalidInputError(error, "lora_request")
