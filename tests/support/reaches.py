"""`@pytest.mark.reaches(pattern, ...)`: a test that is meant for special GPU kernels fails unless it starts them.

Such a test also runs without a GPU, on a `planned` backend. Its calls then compute on the CPU, and what is checked is
their plans for an H100. Each pattern is a regular expression that some kernel's name must contain.
"""

import re

import pytest

import sidelong
import support


def backend_of(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((each for each in parameters if isinstance(each, support.Backend)), None)


def patterns_of(item):
    """Those for the test's backend."""

    def applies(on="sm90", unless=None):
        return backend_of(item).kernel == on and backend_of(item).dtype != unless

    return [pattern for mark in item.iter_markers("reaches") if applies(**mark.kwargs) for pattern in mark.args]


def pytest_configure(config):
    config.addinivalue_line("markers", 'reaches(*patterns, on="sm90", unless=dtype): the kernels that a test is for')


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not getattr(backend_of(item), "is_planned", False) or patterns_of(item)]


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    patterns = patterns_of(pyfuncitem)
    if not patterns:
        return (yield)
    is_planned = backend_of(pyfuncitem).is_planned
    with pytest.MonkeyPatch.context() as patch, sidelong.record_kernels(as_if=90 if is_planned else None) as kernels:
        if is_planned:  # the shapes are a GPU's, and their float64 references would take minutes here
            patch.setattr(support, "COMPARES", False)
        result = yield
    for pattern in patterns:
        assert any(re.search(pattern, kernel) for kernel in kernels), f"no {pattern!r} in {sorted(set(kernels))}"
    return result
