import pytest
import torch

from epifuse._replay import memory


@pytest.fixture(autouse=True)
def with_no_gradients_or_recordings():
    memory.drop_all()
    with torch.no_grad():
        yield
