"""Installing as a stranger would, outside the checkout. These builds leave out the CUDA kernels, to be quick."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv: run scripts/test")]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    environment |= {"EPIFUSE_CUDA": "OFF", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_demo_runs_and_pytorch_stays(source, tmp_path):
    if source == "wheel":
        (package,) = Path(sys.prefix, "dist").glob("*.whl")
        assert package.stat().st_size < 30e6
        assert "-py3-none-" in package.name
    elif source == "sdist":
        run("uv", "build", "--sdist", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.tar.gz")
    else:
        package = f"git+{ROOT.as_uri()}"
    run("uv", "venv", "--python", sys.executable, cwd=tmp_path)
    run("uv", "pip", "install", "torch==2.11.*", cwd=tmp_path)
    run("uv", "pip", "install", package, cwd=tmp_path)
    assert "PyTorch    2.11." in run(".venv/bin/epifuse", "info", cwd=tmp_path)
    output = run(".venv/bin/epifuse", "demo", "--steps", "2", cwd=tmp_path)
    assert "portable" in output
    assert "correctness, not GPU speed" in output


def test_find_package_with_no_pytorch(tmp_path):
    def build(source, folder, *options):
        run("cmake", "-S", source, "-B", folder, "-G", "Ninja", *options, cwd=tmp_path)
        run("cmake", "--build", folder, cwd=tmp_path)

    build(ROOT, "library", "-DEPIFUSE_CUDA=OFF", "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=Debug")
    run("cmake", "--install", "library", "--prefix", tmp_path / "prefix", cwd=tmp_path)
    build(ROOT / "examples/cpp", "user", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    assert run("user/glu_on_cpu", cwd=tmp_path).split() == ["2.85772", "7.85611"]
