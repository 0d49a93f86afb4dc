import ctypes
import ctypes.util
import functools
import os
from collections import Counter
from itertools import chain
from unittest import mock

import iree.runtime as rt
import pytest
from hypothesis import settings

from dimc.targets.iree import compiler
from tools import cudasim

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")

GPUS = ("vulkan", "cuda")
# For each backend, the markers that make its tests thorough.
_THOROUGH_UNDER = {"cpu": ["thorough_if_compiled"]} | dict.fromkeys(GPUS, ("thorough_if_compiled", "thorough_on_gpus"))
_STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on this machine's GPU, not the simulator")
    parser.addoption("--exhaustive", action="store_true", help="also run the combinations that other tests cover")


def pytest_configure(config):
    # Nothing is captured yet. The simulator reports a fault here, since its abort would lose captured output.
    config.stash[_STDERR] = os.dup(2)
    if not config.getoption("exhaustive"):
        # XLA compiles for each new shape, and LLVM's optimizer takes far longer than a test's few calls gain by it.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes")


def _uses_vulkan(item):
    return "vulkan" in item.fixturenames or "vulkan" in item.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == "xla" or any(map(item.get_closest_marker, _THOROUGH_UNDER.get(backend, ()))):
            item.add_marker(pytest.mark.thorough)
        if backend == "numpy" and not item.get_closest_marker("thorough"):
            item.add_marker(pytest.mark.fast)
        if (covered := item.get_closest_marker("covered_on")) and backend not in ("numpy", *covered.args):
            item.add_marker(pytest.mark.exhaustive)
        # A file's tests share their builds, so one worker takes them all, or all that use Vulkan.
        item.add_marker(pytest.mark.xdist_group(f"{item.path}:{_uses_vulkan(item)}"))
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    # Once lavapipe is open, two threads spin until the process ends, and slow all later tests by a tenth.
    items.sort(key=_uses_vulkan)


def pytest_terminal_summary(terminalreporter):
    seconds = Counter()
    for report in chain.from_iterable(terminalreporter.stats.values()):
        if isinstance(report, pytest.TestReport):
            seconds[report.nodeid.partition("::")[0]] += report.duration
    if len(seconds) > 1:
        terminalreporter.section("slowest files")
        for file, total in seconds.most_common(10):
            terminalreporter.line(f"{total:7.1f} s  {file}")


@pytest.fixture(autouse=True, scope="session")
def _iree_compiles_with_tcmalloc():
    """That takes a tenth less time. What the tests run keeps the usual allocator."""
    library = ctypes.util.find_library("tcmalloc_minimal")
    prefix = ["env", f"LD_PRELOAD={library}"] if library else []
    with mock.patch.object(compiler, "_COMPILER", (*prefix, *compiler._COMPILER)):
        yield


@pytest.fixture(autouse=True)
def _fast_tests_do_not_compile(request):
    if not request.node.get_closest_marker("fast"):
        yield
        return
    with mock.patch("dimc.driver.iree_build.compile_module", side_effect=AssertionError("a fast test compiles")):
        yield


@functools.cache
def _has_vulkan():
    try:
        return bool(rt.get_driver("vulkan").query_available_devices())
    except (RuntimeError, ValueError, IndexError):
        return False


def _missing(reason):
    (pytest.fail if os.environ.get("DIMC_REQUIRE_DEVICES") else pytest.skip)(reason)


def _require_gpu():
    """Whoever asks for a GPU should not get a run of skipped tests."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        pytest.fail(f"--gpu needs NVIDIA's driver: {error}", pytrace=False)
    if code := driver.cuInit(0):
        pytest.fail(f"--gpu needs a GPU, but cuInit returned {code}", pytrace=False)


@pytest.fixture
def vulkan():
    if not _has_vulkan():
        _missing("no Vulkan device; on Debian, `apt-get install mesa-vulkan-drivers libvulkan1` gives a software one")


@pytest.fixture(scope="session")
def cuda(pytestconfig):
    """A CUDA device for this process and those that it starts: the simulator, or with --gpu a real one."""
    if pytestconfig.getoption("gpu"):
        _require_gpu()
        return
    try:
        cudasim.install(pytestconfig.stash[_STDERR])
    except cudasim.NoCompilerError as error:
        _missing(str(error))


@pytest.fixture(scope="session")
def simulator(request):
    """For a test that needs the simulator's own reports, log or settings."""
    if request.config.getoption("gpu"):
        pytest.skip("it needs the simulator, and --gpu leaves the real driver in place")
    request.getfixturevalue("cuda")


@pytest.fixture(params=["numpy", "cpu", *GPUS, "xla"])
def backend(request):
    """Each way of running a program that this machine may have."""
    if request.param in GPUS:
        request.getfixturevalue(request.param)
    return request.param
