import pytest

from ranks import Gang


@pytest.fixture
def gang(tmp_path):
    return Gang(tmp_path)
