"""Time and memory of a call, on either device."""

import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]

_FLUSH_BYTES = 256 << 20  # several times an H100's L2


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def call_ms(work: Work, device: torch.device, repeats: int) -> float:
    """The median wall-clock time of an ordinary call, until the device has finished it."""
    flush = torch.empty(_FLUSH_BYTES if device.type == "cuda" else 0, dtype=torch.uint8, device=device)
    times = []
    for _ in range(repeats):
        flush.zero_()
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def replay_ms(work: Work, repeats: int) -> float:
    """The median time of the call's CUDA graph, which leaves Python and the launches out."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    # A capture frees cached memory. For some tens of milliseconds after that, memory is up to 15% slower.
    time.sleep(0.15)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events))


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that the call holds at once in PyTorch's allocator, its results included."""
    gc.disable()  # or older tensors that are collected during the call would be taken off
    try:
        return _peak_on_gpu(work) if device.type == "cuda" else _peak_on_cpu(work)
    finally:
        gc.enable()


def _peak_on_gpu(work: Work) -> int:
    # Autograd's thread may still hold the last call's gradients, and free them during this one. Its next task waits.
    leaf = torch.ones((), device="cuda", requires_grad=True)
    torch.autograd.backward(leaf, leaf.detach())
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


def _peak_on_cpu(work: Work) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(itertools.accumulate(changes, initial=0)))
