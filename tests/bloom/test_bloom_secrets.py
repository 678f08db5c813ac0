"""What a failing `keys()` says reaches the log, but its passwords do not."""

import pytest
from support import eventually

from tiered import Bloom, Cache


@pytest.mark.parametrize(
    "place",
    [
        "postgresql://shop:hunter2@db/shop",
        "postgresql://db/shop?password=hunter2",
        "host=db user=shop password='a hunter2' dbname=shop",
        "Server=db;PWD=hunter2;",
    ],
)
def test_a_failed_build_is_told_without_its_password(place, caplog):
    def keys():
        raise OSError(f"cannot reach {place}")

    with Cache("memory://") as cache:
        items = cache.namespace("items", bloom=Bloom(keys, 100))
        eventually(lambda: items.bloom.info().error and "cannot reach" in caplog.text)
        assert "hunter2" not in items.bloom.info().error + caplog.text
