"""Running chunks of the contexts through joblib."""

import pickle
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any

import joblib
import numpy as np

from treeopt.explore.many.worker import Chunk

Method = Callable[[Any, Chunk], Any]  # of a worker; it returns the chunk's answers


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


def solve_chunks(
    broadcast: Broadcast, method: Method, chunks: Iterable[Chunk], n_jobs: int
) -> Generator[tuple[np.ndarray, Any], None, None]:
    """Yield each chunk's rows with their answers, as soon as the backend hands them over."""
    is_streaming = n_jobs == 1 or joblib.parallel.get_active_backend()[0].supports_return_generator
    parallel = joblib.Parallel(
        n_jobs,
        backend="sequential" if n_jobs == 1 else None,
        return_as="generator_unordered" if is_streaming else "list",
        batch_size=1,
        # Just under the pickle's size, so that joblib maps it from a file.
        max_nbytes=broadcast.pack() - 1 if n_jobs > 1 else None,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* tasks .*", module="joblib")  # on leaving early
        yield from parallel(joblib.delayed(_solve)(broadcast, method, chunk) for chunk in chunks)


def _solve(broadcast: Broadcast, method: Method, chunk: Chunk) -> tuple[np.ndarray, Any]:
    return chunk.rows, method(broadcast.worker, chunk)


_LATEST: dict[str, Any] = {}  # the worker that this process unpickled last, by its token


def _unpack(token: str, packed: np.ndarray) -> Broadcast:
    worker = _LATEST.get(token)
    if worker is None:
        _LATEST.clear()
        worker = _LATEST[token] = pickle.loads(packed.data)
    return Broadcast(worker, token, packed)
