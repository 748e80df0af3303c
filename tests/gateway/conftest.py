import pytest

from tests.gateway.path import running_path


@pytest.fixture
async def path(tmp_path):
    async with running_path(tmp_path) as path:
        yield path
