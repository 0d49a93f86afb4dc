"""Calls an aarch64 artifact under qemu-user, through the `iree-run-module` of IREE's wheel for that machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dimc.runtime.artifact import open_artifact
from dimc.runtime.calls.inputs import prepare_arguments
from dimc.runtime.calls.result import Result

# `make test-thorough` installs the wheel here.
_RUNNER = Path(sys.prefix) / "aarch64/iree/_runtime_libs/iree-run-module"


def call(path, function, inputs, has_dot_product):
    if not (shutil.which("qemu-aarch64") and _RUNNER.exists()):
        reason = "it needs the packages of .ci/install-packages, and what `make test-thorough` installs"
        (pytest.fail if os.environ.get("DIMC_REQUIRE_DEVICES") else pytest.skip)(reason)
    (signature,) = (each for each in open_artifact(path).manifest.functions if each.name == function)
    command = [
        "qemu-aarch64",
        "-L",
        "/usr/aarch64-linux-gnu",
        "-cpu",
        "cortex-a76" if has_dot_product else "cortex-a72",
    ]
    command += [_RUNNER, f"--module={path}", "--device=local-sync", f"--function={function}"]
    for number, argument in enumerate(prepare_arguments(signature, inputs)):
        np.save(path.with_name(f"input{number}.npy"), argument)
        command.append(f"--input=@input{number}.npy")
    outputs = [path.with_name(f"output{number}.npy") for number in range(len(signature.results))]
    subprocess.run([*command, *(f"--output=@{each.name}" for each in outputs)], cwd=path.parent, check=True)
    return Result(signature, [*map(np.load, outputs)])
