import shutil

import pytest

from tests.released.fixtures import RELEASE


@pytest.fixture(autouse=True)
def in_a_copy_of_the_release(tmp_path, monkeypatch):
    """Commands write beside their input, and a batch's keys hash the model's path as it was typed."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / RELEASE.name))
