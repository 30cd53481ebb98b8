"""Rows from Parquet."""

import importlib
from collections.abc import Iterator
from pathlib import Path

from outlast.common.errors import InvalidInputError
from outlast.jobs.readers.row import Row

_ROWS_AT_ONCE = 64  # each may hold images


def read_parquet(path: Path) -> Iterator[Row]:
    try:
        arrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    except ImportError:
        raise InvalidInputError("Parquet needs pyarrow: install Outlast's `data` extra.", "input") from None
    number = 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                # Python's times have no nanoseconds.
                columns = [each.cast("string") if getattr(each.type, "unit", "") == "ns" else each for each in batch]
                for row in arrow.record_batch(columns, names=batch.schema.names).to_pylist():
                    number += 1
                    yield Row(f"Row {number}", row, batch.nbytes // len(batch))
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"{path} cannot be read as Parquet: {error}", "input") from None
