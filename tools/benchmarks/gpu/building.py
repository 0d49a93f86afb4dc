"""Makes a bundle: artifacts without their weights, recorded test programs, and the code that runs both."""

import filecmp
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import dimc
from benchmarks.gpu.contents import INDEX, MODELS, Built, Contents
from benchmarks.gpu.weights import seeded, write_weights
from benchmarks.options import EXAMPLES
from dimc.runtime.artifact import weights_path

MOST_BYTES = 40_000_000
TOOLS = Path(__file__).parents[2]
_EXPORTS = {"encoder": ("minilm.py", "encode"), "decoder": ("smollm.py", "generate")}
_FEW_TESTS = "tests/frontend/functional/test_shape.py"
_CODE = {
    Path(dimc.__file__).parent: ("**/*.py",),
    TOOLS / "benchmarks": ("__init__.py", "timing.py", "gpu/*.py"),
}


def build(
    folder: Path, target: str, arch: str | None, parts: Sequence[str], precisions: Sequence[str], is_small: bool
) -> None:
    """Add a target to a bundle, or replace it there."""
    own = folder / target
    if (own / INDEX).exists():
        shutil.rmtree(own)
    elif own.exists():
        raise dimc.DimcError(f"{own} exists and is no part of a bundle; remove it, or name another folder")
    _copy_code(folder)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        models = [
            _compile(scratch, model, precision, target, arch, is_small)
            for model in MODELS
            if model in parts
            for precision in precisions
        ]
        programs = _record(scratch, target, arch, is_small) if "programs" in parts else None
        Contents(is_small, programs, models).write(scratch)
        shutil.copytree(scratch, own)
    own.chmod(folder.stat().st_mode)


def add_wheels(folder: Path, python: str) -> None:
    """What dimc's runtime imports besides NumPy, for a machine without a network."""
    packages = [f"{name}=={version(name)}" for name in ("iree-base-runtime", "ml_dtypes")]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    command = [sys.executable, "-m", "pip", "download", *options, "--dest", folder / "wheels", *packages]
    if subprocess.run(command, check=False).returncode:
        raise dimc.DimcError(f"pip could not fetch {' and '.join(packages)} for Python {python}")


def check_size(folder: Path) -> None:
    """Count what a bundle is made of, since the folder may hold other things too."""
    parts = [folder / name for name in ("dimc", "benchmarks", "wheels")]
    parts += [index.parent for index in folder.glob(f"*/{INDEX}")]
    size = sum(path.stat().st_size for part in parts for path in part.rglob("*") if path.is_file())
    if size > MOST_BYTES:
        raise dimc.DimcError(f"{folder} has {size / 1e6:.1f} MB, over {MOST_BYTES / 1e6:.0f}; build fewer targets")
    print(f"{folder} has {size / 1e6:.1f} MB. Copy it to the machine with the GPU, and there run: python {folder.name}")


def _compile(folder: Path, model: str, precision: str, target: str, arch: str | None, is_small: bool) -> Built:
    print(f"compiling the {model} in {precision} for {target}", flush=True)
    file, function = _EXPORTS[model]
    example = runpy.run_path(str(EXAMPLES / file))
    if is_small:
        example["model"].layers = example["model"].layers[:1]
    weights = {
        name: seeded(name, [dim.size for dim in each.dims], precision)
        for name, each in example["model"].named_parameters()
    }
    artifact = dimc.compile(
        example[function], target=target, arch=arch, weights=weights, external_weights=True, precision=precision
    )
    path = folder / f"{model}.{precision}.vmfb"
    artifact.save(path)
    _, storage, _ = artifact._build.lowered
    built = Built(model, precision, path.name, {buffer.name: buffer.shape for buffer in storage.buffers})
    _drop_weights(path, built)
    return built


def _drop_weights(artifact: Path, built: Built) -> None:
    """After showing that the other machine will be able to make them again."""
    compiled = weights_path(artifact).rename(artifact.with_suffix(".compiled"))
    write_weights(artifact, built)
    if not filecmp.cmp(compiled, weights_path(artifact), shallow=False):
        raise dimc.DimcError(f"the weights of {artifact.name} are stored in a way that its manifest does not describe")
    compiled.unlink()
    weights_path(artifact).unlink()


def _record(folder: Path, target: str, arch: str | None, is_small: bool) -> str:
    print(f"recording the test programs for {target}", flush=True)
    options = [f"--target={target}"]
    if arch:
        options.append(f"--arch={arch}")
    if is_small:
        options.append(f"--test={_FEW_TESTS}")
    with tempfile.TemporaryDirectory() as name:
        programs = Path(name) / "programs"
        if subprocess.run([sys.executable, TOOLS / "record.py", *options, programs], check=False).returncode:
            raise dimc.DimcError(f"the test programs could not be recorded for {target}")
        return Path(shutil.make_archive(str(folder / "programs"), "xztar", programs)).name


def _copy_code(folder: Path) -> None:
    if (folder / "pyproject.toml").exists() or (folder / "benchmarks/options.py").exists():
        raise dimc.DimcError(f"{folder} holds dimc's sources; name a folder for the bundle alone")
    for package, patterns in _CODE.items():
        for source in (path for pattern in patterns for path in package.glob(pattern)):
            copy = folder / source.relative_to(package.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
    shutil.copyfile(TOOLS / "bench_gpu.py", folder / "bench_gpu.py")
    shutil.copyfile(Path(__file__).with_name("launcher.py"), folder / "__main__.py")
