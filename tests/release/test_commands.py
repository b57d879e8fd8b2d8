import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from epifuse._cli import demo, main, verify
from epifuse._ops import proofs
from epifuse._patterns import matching
from support import downloaded, run_python

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/generated.md", "docs/migrating.md"])
def test_the_code_samples_run(page):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert samples
    for name in re.findall(r'pipeline\("[^"]+", "([^"]+)"', "".join(samples)):
        downloaded(transformers.AutoConfig, name)
    run_python("\n".join(samples))


def test_the_examples_run():
    assert "last loss" in run_python(ROOT / "examples/lightning_training.py", "--").stdout
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    result = run_python(
        *launcher, ROOT / "examples/torchrun_training.py", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo"
    )
    assert "last loss" in result.stdout


def test_the_demo_trains_on_our_kernels_even_on_the_cpu():
    code = "from epifuse._cli import main; main(['demo', '--steps', '2'])"
    assert re.search(r"route +reference +portable +portable", run_python(code, CUDA_VISIBLE_DEVICES="").stdout)


def test_the_demo_ends_with_the_report_of_a_real_model(capsys):
    demo.show_a_real_model("cpu")
    assert re.search(r"model\.layers\.\{0-\d+\} .*mlp\(silu gate, plain\)", capsys.readouterr().out)


def test_bench_writes_json(tmp_path):
    path = tmp_path / "bench.json"
    assert main(["bench", "--suite", "cpu", "--match", "Swoosh, torch.bfloat16", "--json", str(path)]) == 0
    report = json.loads(path.read_text())
    assert {"epifuse", "Python", "PyTorch", "built for"} <= report["system"].keys()
    assert str(Path.home()) not in path.read_text()
    (row,) = report["rows"]
    assert (row["kernels"], set(row["microseconds"])) == (["elementwise"], {"epifuse", "eager"})


def test_verify_with_no_gpu_does_not_pass(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["verify"]) == 2
    assert "nothing was verified" in capsys.readouterr().out


@pytest.mark.gpu
def test_verify_names_the_first_differing_input(monkeypatch, capsys):
    monkeypatch.setattr(proofs, "has_eagers_bits", lambda *_: True)  # else it would be left to PyTorch
    monkeypatch.setattr(matching, "has_eagers_bits", lambda *_: True)
    monkeypatch.setitem(verify.ACTIVATIONS, "relu", lambda x: torch.where(x == 3, 4, x.relu()))
    assert main(["verify"]) == 1
    assert "for the input 3.0 got 3.0, but eager gives 4.0" in capsys.readouterr().out
