import os
import shutil
import subprocess
from pathlib import Path

import pytest

import epifuse
from epifuse import _native
from support import run_python

pytestmark = pytest.mark.slow

CALLS = """
import epifuse, torch
x = torch.ones(2, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU())
expected = model(x)
epifuse.fuse(model)
assert torch.equal(epifuse.activate(x, "silu"), torch.nn.functional.silu(x))
assert torch.equal(model(x), expected)
epifuse.timestep_embedding(x, 8)
deep = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU()) for _ in range(8)])
expected = deep(x)
epifuse.fuse(deep)
assert all(torch.equal(deep(x), expected) for _ in range(20))
from epifuse._cli import main
main(["info"])
"""


@pytest.mark.parametrize("contents", [None, b"not a library"], ids=["missing", "broken"])
def test_without_the_native_library(tmp_path, contents):
    copy = shutil.copytree(
        Path(epifuse.__file__).parent, tmp_path / "epifuse", ignore=shutil.ignore_patterns(_native.PATH.name)
    )
    if contents:
        (copy / _native.PATH.name).write_bytes(contents)
    result = run_python(CALLS, cwd=tmp_path)
    assert result.stderr.count("RuntimeWarning") == 1
    assert "<string>:7: RuntimeWarning: epifuse runs plain PyTorch here, because its native library" in result.stderr
    assert "route reference, because its native library did not load" in result.stdout


def test_import_before_torch_with_no_gpu_visible():
    program = (
        "import epifuse, torch, sys; print(epifuse.glu(torch.ones(2), 'relu').item(), 'torch._dynamo' in sys.modules)"
    )
    result = run_python(program, CUDA_VISIBLE_DEVICES="")
    assert (result.stdout.strip(), result.stderr) == ("1.0 False", "")


def test_the_route_from_the_environment():
    program = """
import epifuse, torch
with epifuse._native.launches() as ran:
    epifuse.activate(torch.ones(2), "silu")
print(len(ran))
"""
    assert run_python(program, EPIFUSE_ROUTE="reference").stdout.strip() == "0"
    assert "EPIFUSE_ROUTE is 'fast'" in run_python(program, check=False, EPIFUSE_ROUTE="fast").stderr


@pytest.mark.skipif(not shutil.which("cmake") or os.name == "nt", reason="needs CMake and a shell")
@pytest.mark.parametrize(
    ("nvcc", "cause"),
    [
        ("exit 1", "no nvcc was found"),
        ("echo release 11.8", "older than 12.8"),
        ('[ "$1" = --version ] && echo release 13.0', "cannot compile"),
    ],
)
def test_a_build_beside_a_driver_does_not_silently_leave_cuda_out(tmp_path, nvcc, cause):
    for name, script in {"nvidia-smi": "", "nvcc": nvcc}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def configure(*options):
        command = ["cmake", "-S", Path(__file__).parents[2], "-B", tmp_path / "build", *options]
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDACXX": str(tmp_path / "nvcc")}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    failed = configure()
    assert failed.returncode != 0
    assert all(words in " ".join(failed.stderr.split()) for words in (cause, "Install a wheel", "EPIFUSE_CUDA=OFF"))
    assert configure("-DEPIFUSE_CUDA=OFF").returncode == 0
