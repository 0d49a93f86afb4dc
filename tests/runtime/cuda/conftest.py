import pytest


@pytest.fixture(autouse=True)
def _on_cuda(cuda):
    """Every test here needs the device."""
