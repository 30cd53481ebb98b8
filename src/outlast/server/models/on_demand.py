"""An `Executor` whose worker comes and goes, while its engine stays with the tokenizer and the statistics."""

import contextvars
import functools
import logging
import select
from concurrent.futures import Future

from outlast.common.errors import EngineDeadError
from outlast.common.ipc.messages import Load
from outlast.common.logs import logger
from outlast.engine.executors.base import Post
from outlast.engine.executors.local_worker import LocalWorker, new_journal
from outlast.engine.stats import StatsCollector
from outlast.frontend.grammar.grammars import Grammars
from outlast.frontend.settings import Settings

_thread_serves = contextvars.ContextVar("model", default="")


def _name_the_model(record: logging.LogRecord) -> bool:
    if name := _thread_serves.get():
        record.msg, record.args = f"{name}: {record.getMessage()}", None
    return True


def _log_this_thread_as(name: str) -> None:
    _thread_serves.set(name)
    logger.addFilter(_name_the_model)


class OnDemandWorker:
    """Begins unloaded. Any thread may call `load` and `unload`, and a request may be submitted only between them."""

    def __init__(self, name: str, settings: Settings, collector: StatsCollector, post: Post) -> None:
        self.max_sequences = settings.worker.max_sequences
        self.journal = new_journal(settings)
        self.grammars: Grammars | None = None
        self.has_served = True  # so that the engine does not wait for a worker
        self._settings, self._collector, self._post = settings, collector, post
        self._worker: LocalWorker | None = None
        self._loading: Future[None] | None = None
        post(functools.partial(_log_this_thread_as, name))

    def load(self) -> Future[None]:
        self._post(functools.partial(self._load, done := Future[None]()))
        return done

    def unload(self) -> Future[None]:
        """The future is done once the worker has ended and its memory is free."""
        self._post(functools.partial(self._unload, done := Future[None]()))
        return done

    @property
    def cache_tokens(self) -> int:
        return (worker.cache_tokens if (worker := self._worker) else 0) or self._settings.worker.max_model_len

    @property
    def weights_digest(self) -> bytes:
        return worker.weights_digest if (worker := self._worker) else b""

    @property
    def error(self) -> Exception | None:
        return worker.error if (worker := self._worker) else None

    def watch(self, poller: "select.poll") -> float | None:
        return self._worker.watch(poller) if self._worker else None

    def receive(self) -> None:
        if not (worker := self._worker):
            return
        worker.receive()
        if self._loading and worker.has_served:
            if worker.cache_tokens < self._settings.worker.max_model_len:
                logger.warning("The KV cache limits a request to %d tokens.", worker.cache_tokens)
            loading, self._loading = self._loading, None
            loading.set_result(None)
        elif self._loading and (error := worker.error):
            self._stop(error)

    def send(self) -> None:
        if self._worker:
            self._worker.grammars = self.grammars
            self._worker.send()

    def recover(self, error: BaseException) -> None:
        if self._worker:
            self._worker.recover(error)
        if self._loading:
            self._stop(EngineDeadError(repr(error)))

    def close(self) -> None:
        self._stop(EngineDeadError("The engine has been shut down."))

    def disown(self) -> None:
        if self._worker:
            self._worker.disown()

    def _load(self, done: Future[None]) -> None:
        logger.info("Loading.")
        self._loading = done
        try:
            self._worker = LocalWorker(self._settings, self._collector, self._post, self.journal)
        except OSError as error:
            self._stop(EngineDeadError(f"Its memory cannot be opened: {error}"))

    def _unload(self, done: Future[None]) -> None:
        try:
            self._stop(EngineDeadError("The model has been unloaded."))
            logger.info("Unloaded.")
        finally:
            done.set_result(None)

    def _stop(self, error: Exception) -> None:
        worker, loading, self._worker, self._loading = self._worker, self._loading, None, None
        if worker:
            worker.close()
        self.journal.fail_all(error)
        self.journal.worker_lost()
        self._collector.on_load(Load(), 0)
        if loading:
            loading.set_exception(error)
