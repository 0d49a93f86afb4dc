"""Two ranks in two processes."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from time import sleep

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import batch, floats, random_rows, random_weights, time

pytestmark = pytest.mark.thorough

MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"
width = rf.Dim(8, name="width")
hidden = rf.Dim(21, name="hidden")
model = rf.Sequential(rf.Linear(width, hidden), rf.relu, rf.Linear(hidden, width))
WEIGHTS = random_weights(model)
X = np.stack(random_rows([5000] * 3, 8))


@dimc.export({"x": floats(batch, time, width)}, model=model)
def forward(x):
    rf.assert_(rf.is_finite(y := model(x)), "it is not finite")
    return y


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi")
    dimc.compile(forward, weights=WEIGHTS, mesh="all:2", layout="hidden:all").save(folder / "model.vmfb")
    np.savez(folder / "in.npz", x=X, time=[5000, 0, 7])
    return folder


RUN = [sys.executable, "-m", "dimc", "run", "model.vmfb", "--input=in.npz", "-o", "out.npz"]


def launch(folder, *arguments, **variables):
    options = {"cwd": folder, "env": os.environ | variables, "text": True, "timeout": 60}
    return subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False, **options)


def assert_result(folder, finished):
    assert (finished.returncode, finished.stdout) == (0, "")
    with np.load(folder / "out.npz") as out:
        expected = dimc.interpret(forward, weights=WEIGHTS)(x=X, time=[5000, 0, 7])
        np.testing.assert_allclose(out["output"], expected["output"], atol=1e-5)
    (folder / "out.npz").unlink()


def test_dimc_run(folder):
    assert_result(folder, launch(folder, MPIEXEC, "-n", "2", *RUN))


def test_the_wrong_number_of_ranks(folder):
    finished = launch(folder, MPIEXEC, "-n", "3", *RUN)
    assert finished.returncode
    assert "has 2 ranks, but this job has 3; start it with mpiexec -n 2" in finished.stdout


@pytest.fixture
def hosts():
    """Two network namespaces, with a virtual cable between them."""

    def ip(command):
        return subprocess.run(["ip", *command.split()], capture_output=True, text=True, check=True).stdout

    names = [f"dimc-{os.getpid()}-{side}" for side in "ab"]
    try:
        ip(f"netns add {names[0]}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces need root and iproute2")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            for command in (f"address add 192.0.2.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {command}")
        for _ in range(100):  # The kernel reports a link as up a moment later.
            if all("state UP" in ip(f"-n {name} link show cable") for name in names):
                break
            sleep(0.1)
        yield names, lambda: int(ip(f"netns exec {names[0]} cat /sys/class/net/cable/statistics/rx_bytes"))
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_two_hosts_over_tcp(folder, hosts):
    names, received = hosts
    first, second = (["-n", "1", "ip", "netns", "exec", name, *RUN] for name in names)
    only_tcp = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "cable", "UCX_TLS": "tcp,self"}
    assert_result(folder, launch(folder, MPIEXEC, *first, ":", *second, **only_tcp, UCX_NET_DEVICES="cable"))
    assert received() > 5007 * 8 * 4


SCRIPT = """
import os, signal, numpy as np, dimc
from dimc.support.collectives import Rank
is_odd, x = os.environ["PMI_RANK"] == "1", np.ones((2, 3, 8))
{before}
model = dimc.load("model.vmfb", timeout=3)
def call(x):
    return model.forward(x=x, time=[2] * len(x))
try:
    call(x * np.inf)
except dimc.DimcError as error:
    assert "not finite" in str(error)
x[:, 2] = os.getpid()  # Padding may differ.
call(x)
if is_odd:
    {odd}
call(x)
print("finished")
"""


@pytest.mark.parametrize(
    ("before", "odd", "message"),
    [
        ("", "pass", "finished"),
        ("", "raise KeyError('oops')", "rank 1 raised KeyError('oops')"),
        ("", "raise SystemExit", "rank 1 has ended"),
        ("", "Rank.all_reduce = lambda *_: 1 / 0", "rank 1 failed: ZeroDivisionError"),
        ("", "os.kill(os.getpid(), signal.SIGKILL)", "Killed (signal 9)"),
        ("", "os.kill(os.getpid(), signal.SIGSTOP)", "rank 1 has stalled or died: rank 0 waited 3 s"),
        ("", "x = x[:1]", "rank 1: forward(x of shape (1, 3, 8), time=[2])"),
        ("", "x = x * 2", "the ranks disagree"),
        ("if is_odd: signal.pause()", "pass", "not all ranks called dimc.load within 3 s"),
    ],
)
def test_no_failure_hangs(folder, before, odd, message):
    finished = launch(folder, MPIEXEC, "-n", "2", sys.executable, "-c", SCRIPT.format(before=before, odd=odd))
    assert message in finished.stdout
    assert (finished.returncode == 0) == (message == "finished") == ("finished" in finished.stdout)
