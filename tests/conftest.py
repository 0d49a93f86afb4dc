import functools
import os

import iree.runtime as rt
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the library and of sharding, the quick tests run only the rules for padding on Vulkan."""
    for item in items:
        is_slow = item.path.parent.name in ("frontend", "sharding") and item.path.name != "test_ragged.py"
        if is_slow and hasattr(item, "callspec") and item.callspec.params.get("backend") == "vulkan":
            item.add_marker(pytest.mark.thorough)


@functools.cache
def _has_vulkan():
    try:
        return bool(rt.get_driver("vulkan").query_available_devices())
    except (RuntimeError, ValueError, IndexError):
        return False


@pytest.fixture
def vulkan():
    if not _has_vulkan():
        reason = "no Vulkan device; on Debian, `apt-get install mesa-vulkan-drivers libvulkan1` gives a software one"
        (pytest.fail if os.environ.get("DIMC_REQUIRE_DEVICES") else pytest.skip)(reason)


@pytest.fixture(params=["numpy", "cpu", "vulkan"])
def backend(request):
    """Each way of running a program that this machine may have."""
    if request.param == "vulkan":
        request.getfixturevalue("vulkan")
    return request.param
