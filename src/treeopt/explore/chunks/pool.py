"""Handing the rows of a table to workers through joblib, and gathering their answers."""

import math
import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import joblib
import numpy as np

from treeopt.core.run import Status
from treeopt.explore.series import Series
from treeopt.explore.table import CODES, AnswerTable

_SINGLE_CHUNK = 16  # the most rows in a chunk that is solved row by row
_CHUNKS_PER_JOB = 4


class Chunk(NamedTuple):
    """Some rows of the table."""

    rows: np.ndarray  # (rows,) their positions
    values: np.ndarray  # (rows, columns) encoded
    deadline: float  # by `time.time`, which other machines can read

    @property
    def remaining(self) -> float:
        return max(self.deadline - time.time(), 0.0)


Method = Callable[[Any, Chunk], Any]  # of a worker; it returns the chunk's answers


class Rows(Protocol):
    def encoded(self, rows: np.ndarray, /) -> np.ndarray:
        """What a worker needs to know of the rows at these positions."""


class Pool:
    """The workers of one call. `run` has the limits for each of them."""

    def __init__(self, series: Series, rows: Rows, n_jobs: int | None, threads: int | None) -> None:
        """`n_jobs` and `threads` are as the user gave them."""
        self._series, self._rows, self.n_jobs = series, rows, joblib.effective_n_jobs(n_jobs)
        is_shared = self.n_jobs > 1 and threads is None
        self.run = replace(series.run, threads=1) if is_shared else series.run

    def fill(self, table: AnswerTable, worker: Any, in_batches: bool = True) -> None:
        """Enter the answers of a table's pending rows, until the series is stopped.

        The worker has a `batch_size`, and the methods `solve_in_batches` and `solve_singly`.
        """
        broadcast = Broadcast(worker)
        # Easy rows go first, so that under a time limit no hard row keeps them waiting.
        if in_batches:
            self._fill(table, broadcast, type(worker).solve_in_batches, worker.batch_size)
        self._fill(table, broadcast, type(worker).solve_singly, _SINGLE_CHUNK)

    def map(
        self, broadcast: "Broadcast", method: Method, rows: np.ndarray, size: int
    ) -> Generator[tuple[np.ndarray, Any], None, None]:
        """Yield chunks of at most `size` rows with their answers, as the backend hands them over.

        Once the series is stopped, no further chunk begins.
        """
        is_alone = self.n_jobs == 1
        is_streaming = is_alone or joblib.parallel.get_active_backend()[0].supports_return_generator
        parallel = joblib.Parallel(
            self.n_jobs,
            backend="sequential" if is_alone else None,
            return_as="generator_unordered" if is_streaming else "list",
            batch_size=1,
            # Just under the pickle's size, so that joblib maps it from a file.
            max_nbytes=None if is_alone else broadcast.pack() - 1,
        )
        chunks = self._chunks(rows, size)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* tasks .*", module="joblib")  # on leaving early
            yield from parallel(joblib.delayed(_solve)(broadcast, method, own) for own in chunks)

    def _fill(self, table: AnswerTable, broadcast: "Broadcast", method: Method, size: int) -> None:
        pending, count = np.flatnonzero(table.is_pending), len(table.status)
        if not len(pending) or self._series.is_stopped:
            return
        done = count - len(pending)
        with closing(self.map(broadcast, method, pending, size)) as arrivals:
            for rows, part in arrivals:
                table.put(rows, part)
                if (part.status == CODES[Status.INTERRUPTED]).any():
                    raise KeyboardInterrupt
                done += int((~part.is_pending).sum())
                self._series.show(done / count, f"{done:,} of {count:,} rows")

    def _chunks(self, rows: np.ndarray, size: int) -> Iterator[Chunk]:
        if self.n_jobs > 1:
            size = min(size, math.ceil(len(rows) / self.n_jobs / _CHUNKS_PER_JOB))
        for start in range(0, len(rows), size):
            if self._series.is_stopped:
                return
            own, seconds = rows[start : start + size], self._series.run.clock.remaining
            yield Chunk(own, self._rows.encoded(own), time.time() + seconds)


class Broadcast:
    """Carries a worker to other processes: it is pickled once, and unpickled once in each.

    The pickle is an array, which joblib writes to one file that all local processes map. It also
    makes this object large enough for dask to scatter it, rather than send it with each chunk.
    """

    def __init__(self, worker: Any, token: str = "", packed: np.ndarray | None = None) -> None:
        self.worker, self._token, self._packed = worker, token or uuid.uuid4().hex, packed

    def pack(self) -> int:
        """Pickle the worker, unless that is done, and return the size in bytes."""
        if self._packed is None:
            wrapped = joblib.wrap_non_picklable_objects(self.worker, keep_wrapper=False)
            self._packed = np.frombuffer(pickle.dumps(wrapped), np.uint8)
        return self._packed.nbytes

    def __sizeof__(self) -> int:
        return self.pack()

    def __reduce__(self) -> tuple[Any, ...]:
        self.pack()
        return _unpack, (self._token, self._packed)


def _solve(broadcast: Broadcast, method: Method, chunk: Chunk) -> tuple[np.ndarray, Any]:
    return chunk.rows, method(broadcast.worker, chunk)


_LATEST: dict[str, Any] = {}  # the worker that this process unpickled last, by its token


def _unpack(token: str, packed: np.ndarray) -> Broadcast:
    worker = _LATEST.get(token)
    if worker is None:
        _LATEST.clear()
        worker = _LATEST[token] = pickle.loads(packed.data)
    return Broadcast(worker, token, packed)
