import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, dimc
dimc.compile(dimc.export({"x": dimc.Spec([], "float32")})(lambda x: x * 2)).save("m.vmfb")
print(dimc.load("m.vmfb").forward(x=21)["output"], dimc.__file__, {"torch", "jax"} & set(sys.modules))
"""


def test_the_wheel_is_whole(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, ROOT], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True)
    assert printed == f"42.0 {tmp_path / 'site/dimc/__init__.py'} set()\n"
