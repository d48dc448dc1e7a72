"""The engine's settings, which are stored in Dask's configuration under ``distmarkov``."""

from contextlib import AbstractContextManager
from typing import Any, cast

import dask.config
from dask.utils import parse_bytes

from distmarkov.errors import DistmarkovError, require_count


def configure(
    *,
    workers: int | None = None,
    memory: int | str | None = None,
    progress: bool | None = None,
    block_frames: int | None = None,
    task_frames: int | None = None,
    chunk_shape: tuple[int, int] | None = None,
) -> AbstractContextManager[object]:
    """Set the execution options, permanently or within a ``with`` block.

    The options change no count, and change floating-point results only by rounding.

    Parameters
    ----------
    workers : int, optional
        The number of local cores to use when there is no ``dask.distributed`` client. By default all.
    memory : int or str, optional
        The memory for each local worker, in bytes or as a string such as ``"2 GB"``. By default the machine's
        memory divided by `workers`.
    progress : bool, optional
        Whether to show progress bars. By default, in a notebook or when standard error is a terminal.
    block_frames, task_frames : int, optional
        The number of frames in a block and in a task. By default planned from the data and the workers' memory.
    chunk_shape : tuple of (int, int), optional
        The frames and columns in a chunk of a new store. By default a chunk has about 4 MiB.

    Returns
    -------
    context manager
        The options apply immediately. Exiting the context restores the previous ones.

    Raises
    ------
    DistmarkovError
        If a number is not a positive integer, or `memory` or `chunk_shape` is malformed.
    """
    memory = None if memory is None else parse_memory(memory)
    counts = {"workers": workers, "memory": memory, "block_frames": block_frames, "task_frames": task_frames}
    values: dict[str, Any] = {name: require_count(name, value) for name, value in counts.items() if value is not None}
    if progress is not None:
        values["progress"] = progress
    if chunk_shape is not None:
        if not isinstance(chunk_shape, tuple | list) or len(chunk_shape) != 2:
            raise DistmarkovError(f"chunk_shape is {chunk_shape!r}; expected (frames, columns).")
        values["chunk_shape"] = tuple(require_count("chunk_shape", size) for size in chunk_shape)
    return cast(AbstractContextManager[object], dask.config.set({f"distmarkov.{key}": values[key] for key in values}))


def get_setting(name: str) -> Any:
    """Return the value of the `configure` option `name`, or None if it is unset."""
    return dask.config.get(f"distmarkov.{name}", None)


def parse_memory(size: int | str) -> int:
    """Convert a size such as ``"2 GB"`` to bytes."""
    try:
        return int(parse_bytes(size))
    except ValueError:
        raise DistmarkovError(f"memory={size!r} is not an amount of memory, such as '2 GB'.") from None
