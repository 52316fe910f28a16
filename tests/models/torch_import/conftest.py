import sys

import pytest


@pytest.fixture(autouse=True)
def _one_thread():
    """Beside JAX and other workers, PyTorch's threads spend most of their time waiting for each other."""
    if (torch := sys.modules.get("torch")) is None:  # Stored graphs run without it.
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
