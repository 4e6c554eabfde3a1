"""Failures that are no fault of the program, and so end it with a message in place of a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Only PyTorch's GPU allocator has an exception of its own. Its CPU allocator, CUDA and cuBLAS raise RuntimeError.
_NO_MEMORY = re.compile("can't allocate memory|size calculation overflowed|bad_alloc|out of memory|ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except OSError as error:
        raise SystemExit(f"Stopped: {error}") from None
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise SystemExit(f"Out of memory; try a smaller input or another device. ({first_line(error)})") from None
