import pytest

from tests.support.cuda_driver import open_stream


@pytest.fixture
def stream(simulator):
    with open_stream() as opened:
        yield opened
