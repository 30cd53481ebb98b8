"""Fetches files from the Hub, and shows each by its name: as a bar on a terminal, and otherwise as lines in the log."""

import contextlib
import inspect
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from outlast.common.logs import logger
from outlast.frontend.hub.download import Download

_FILES_AT_ONCE = 8
_LOG_INTERVAL_S = 10.0
_NAME_WIDTH = 40  # half a terminal. A name's end has its tag and its part
# The library's oldest versions do not report a file's progress. On a terminal they draw a bar with its name.
_REPORTS_PROGRESS = "tqdm_class" in inspect.signature(hf_hub_download).parameters


class HiddenBar(tqdm):
    """Takes the place of the library's own bars, which name no file."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


class _Progress:
    """One file's bar, or its lines in the log."""

    def __init__(self, name: str, size_bytes: int) -> None:
        self._name, self._size_bytes = name, size_bytes
        self._start = self._logged_at = time.monotonic()
        self._bar = tqdm(  # type: ignore[no-untyped-call]
            desc=name if len(name) <= _NAME_WIDTH else f"...{name[3 - _NAME_WIDTH :]}",
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt}B {rate_fmt} {remaining}",
            total=size_bytes or None,
            unit="B",
            unit_scale=True,
            dynamic_ncols=True,
            disable=not (_REPORTS_PROGRESS and sys.stderr and sys.stderr.isatty()),
        )
        self._logs = self._bar.disable  # which HF_HUB_DISABLE_PROGRESS_BARS sets too

    def show(self, done_bytes: int) -> None:
        done_bytes = min(done_bytes, self._size_bytes or done_bytes)
        self._bar.update(done_bytes - self._bar.n)
        if self._logs and (now := time.monotonic()) - self._logged_at >= _LOG_INTERVAL_S:
            self._logged_at, rate = now, done_bytes / (now - self._start)
            of_all = f" of {_bytes(self._size_bytes)}" * bool(self._size_bytes)
            logger.info("%s: %s%s, at %s/s.", self._name, _bytes(done_bytes), of_all, _bytes(rate))

    def finish(self) -> None:
        self._bar.update(max(self._size_bytes - self._bar.n, 0))
        if self._logs:
            logger.info("%s: downloaded in %.0f s.", self._name, time.monotonic() - self._start)

    def close(self) -> None:
        self._bar.close()


def fetch(download: Download, **access: Any) -> None:
    """Puts the missing files into the download cache. `access` is for `hf_hub_download`."""
    names, stopped = download.missing, threading.Event()
    size_bytes = sum(map(download.bytes_to_fetch, names))
    what = names[0] if len(names) == 1 else f"{len(names)} files"
    logger.info("Downloading %s of %s%s.", what, download.repository, f", {_bytes(size_bytes)}" * bool(size_bytes))
    if len(names) == 1:  # on this thread, where Ctrl-C reaches every kind of transfer
        _fetch_file(download, names[0], stopped, access)
        return
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        try:
            for done in as_completed([pool.submit(_fetch_file, download, name, stopped, access) for name in names]):
                done.result()
        except KeyboardInterrupt:
            stopped.set()
            logger.info("Stopping the download. Files that are complete are kept.")
            _abort_xet()
            raise
        finally:
            pool.shutdown(cancel_futures=True)  # after a failure, files that are under way are finished and kept


def _abort_xet() -> None:
    """The library does this itself only for a transfer on the thread that Ctrl-C interrupts."""
    with contextlib.suppress(ImportError):  # its older versions cannot
        from huggingface_hub.utils._xet import abort_xet_session

        abort_xet_session()  # type: ignore[no-untyped-call]


def _fetch_file(download: Download, name: str, stopped: threading.Event, access: dict[str, Any]) -> None:
    progress, thread = _Progress(name, download.files[name].size_bytes), threading.get_ident()

    def check_stopped() -> None:
        if stopped.is_set() and threading.get_ident() == thread:  # Xet's own threads would print the error and go on
            raise CancelledError

    class Counter(HiddenBar):
        """Xet storage writes in bursts, and receives less than it writes. So the larger count is shown."""

        received = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            check_stopped()

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            self.update_transfer(0)

        def update_transfer(self, n: int) -> None:
            check_stopped()
            self.received += n
            progress.show(int(max(self.n, self.received)))

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            """The bar has its own rate."""

    counting: dict[str, Any] = {"tqdm_class": Counter} if _REPORTS_PROGRESS else {}
    try:
        hf_hub_download(download.repository, name, revision=download.commit, **counting, **access)
        progress.finish()
    finally:
        progress.close()


def _bytes(size: float) -> str:
    return str(tqdm.format_sizeof(size, "B"))
