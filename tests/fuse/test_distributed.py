import concurrent.futures
import os
from pathlib import Path

import pytest

from support import run_python


@pytest.mark.slow
def test_ddp_fsdp2_and_dtensor(tmp_path):
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), os.environ.get("PYTHONPATH", "")])

    def worker(rank):
        arguments = (here / "distributed_worker.py", str(rank), tmp_path / "store")
        return run_python(*arguments, PYTHONPATH=path, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="").stdout

    assert all("passed" in output for output in concurrent.futures.ThreadPoolExecutor(2).map(worker, range(2)))
