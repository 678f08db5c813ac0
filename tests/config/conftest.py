import os

import pytest


@pytest.fixture(autouse=True)
def no_settings_in_the_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TIERED_") and name != "TIERED_REDIS_SERVER":
            monkeypatch.delenv(name)


@pytest.fixture
def write(tmp_path):
    """Save text or bytes as tiered.toml, and return its path."""

    def write(content):
        path = tmp_path / "tiered.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
