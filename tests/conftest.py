import pytest
import torch
from hypothesis import HealthCheck, settings

import sidelong
from support import Backend

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CPU_KERNELS = sidelong.available_kernels("cpu")
GPU_KERNELS = sidelong.available_kernels("cuda")


def pytest_report_header():
    return f"sidelong kernels: cpu {CPU_KERNELS}, gpu {GPU_KERNELS}"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPU_KERNELS:
            item.add_marker(pytest.mark.skip(reason="no GPU that sidelong has kernels for"))


def backends(device, kernels, dtypes):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    return [
        pytest.param(Backend(device, kernel, dtype), id=f"{kernel}-{str(dtype)[6:]}", marks=marks)
        for kernel in kernels
        for dtype in dtypes
    ]


HALVES = [torch.bfloat16, torch.float16]


def use(request):
    torch.manual_seed(0)
    with sidelong.force_kernel(request.param.kernel):
        yield request.param


@pytest.fixture(params=backends("cpu", CPU_KERNELS, [torch.float32, *HALVES]) + backends("cuda", ["sm90"], HALVES))
def backend(request):
    """Every kernel family in every type."""
    yield from use(request)


@pytest.fixture(params=backends("cpu", CPU_KERNELS[:1], [torch.float32]) + backends("cuda", ["sm90"], HALVES[:1]))
def each_device(request):
    """One kernel and type on each device, for what does not depend on them."""
    yield from use(request)


@pytest.fixture(params=backends("cuda", ["sm90"], HALVES[:1]))
def gpu(request):
    yield from use(request)


@pytest.fixture
def deterministic():
    """Also makes PyTorch fill new memory with NaN, which shows any element that a kernel leaves unwritten."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
