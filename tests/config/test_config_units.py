import contextlib
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiered._base.errors import ConfigError
from tiered._config import units
from tiered._config.urls import redact_url

READERS = [units.seconds, units.size, units.count, units.share, units.number, units.flag]


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        (0, [0, "0", "0s", timedelta()]),
        (0.3, [0.3, "0.3", "300ms", "300 ms", "300 MS", ".3s", Decimal("0.3"), Fraction(3, 10)]),
        (0.00025, ["250us", "250µs", "250 microseconds"]),
        (1800, ["30m", "30 min", " 30 Minutes ", "30\xa0min", "0.5h", "1_800s", "PT30M"]),
        (5400, ["1h30m", "1H30M", "1h 30m", "1 hour, 30 minutes", timedelta(minutes=90)]),
        (14 * 86400, ["14d", "2 weeks", "P14D"]),
    ],
)
def test_spellings_of_a_duration(expected, spellings):
    found = [units.seconds(each, "ttl") for each in spellings]
    assert found == [expected] * len(spellings)
    assert {type(each) for each in found} == {float}


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        (64_000_000, [64_000_000, 64e6, "64000000", "64MB", "64 MB", "64mb", "64M", "0.064GB"]),
        (64 * 2**20, ["64MiB", "64 mib", "64Mi", "65536 KiB"]),
        (512, ["512B", "512 bytes", "0.5KiB"]),
    ],
)
def test_spellings_of_a_size(expected, spellings):
    assert [units.size(each, "local_bytes") for each in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("reader", "value", "cause"),
    [
        (units.seconds, "1,5s", "comma is ambiguous"),
        (units.seconds, "1,500 ms", "comma is ambiguous"),
        (units.seconds, "1M", "minutes or months"),
        (units.seconds, "1 month", "the units are"),
        (units.seconds, "1h30", "a duration such as"),
        (units.seconds, "1:30", "a duration such as"),
        (units.seconds, "P1M", "a duration such as"),
        (units.seconds, "-5m", "'-5m'"),
        (units.seconds, -1, "not negative"),
        (units.seconds, timedelta.max, "100 years"),
        (units.positive_seconds, "0ms", "above zero"),
        (units.size, "64 MBi", "did you mean 'MB'"),
        (units.size, "64.000 kB", "point is ambiguous"),
        (units.size, "0MB", "1 or more"),
        (units.count, "10.000", "point is ambiguous"),
        (units.count, "10,000", "comma is ambiguous"),
        (units.count, 1.5, "whole number"),
        (units.count, 2**60, "at most"),
        (units.share, 10, '"10%"'),
        (units.share, "100%", "below 1"),
        (units.flag, 2, "true or false"),
    ],
)
def test_a_refusal_names_the_setting_and_the_cause(reader, value, cause):
    with pytest.raises(ConfigError, match=r"^knob must be") as caught:
        reader(value, "knob")
    assert cause in str(caught.value)


@pytest.mark.parametrize("reader", READERS[:-1])
def test_what_is_no_quantity_is_refused_in_a_short_message(reader):
    odd = [True, False, None, "", b"5", [5], 1j, float("nan"), "nan", float("inf"), Decimal("sNaN")]
    for value in [*odd, 10**5000, "1" * 10**6, "1s" * 10**6, "1" * 99 + "!"]:
        with pytest.raises(ConfigError) as caught:
            reader(value, "knob")
        assert len(str(caught.value)) < 250


@given(st.text("0123456789.,_ -%eEPTsmhMBi²٣") | st.text() | st.floats() | st.integers())
def test_any_value_is_read_or_refused(value):
    for reader in READERS:
        with contextlib.suppress(ConfigError):
            assert 0 <= reader(value, "knob") < float("inf")


@given(st.integers(0, 10**14), st.integers(1, 2**50))
def test_what_is_printed_reads_back(microseconds, size):
    assert units.seconds(units.duration_text(microseconds / 1e6), "ttl") == microseconds / 1e6
    assert units.size(units.size_text(size), "local_bytes") == size


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://localhost:6379/0", "redis://localhost:6379/0"),
        ("redis://[::1]:6379", "redis://[::1]:6379"),
        ("redis+cluster://a:1,b:2", "redis+cluster://a:1,b:2"),
        ("unix:///run/redis.sock?db=2", "unix:///run/redis.sock?db=2"),
        ("redis://app:secret@host:6379/0", "redis://app:***@host:6379/0"),
        ("redis://secret@host", "redis://***@host"),
        ("redis://:a/b#c?d@e@host", "redis://:***@host"),
        ("redis://app:secret", "redis://app:***"),
        ("app:secret@host", "app:***@host"),
        ("unix:///run/r.sock?db=1&password=a&b", "unix:///run/r.sock?db=1&password=***"),
        ("redis://:a@host?sentinel_password=b", "redis://:***@host?sentinel_password=***"),
    ],
)
def test_a_url_is_shown_without_its_password(url, expected):
    assert redact_url(url) == expected


@given(st.lists(st.sampled_from(["§", "§", *":/@?#&=,1", "://", "password="])).map("".join))
def test_no_part_of_an_unescaped_password_is_shown(password):
    for url in ["redis://app:§{}§@host:1/0", "redis://host:1/0?password=§{}§"]:
        assert "§" not in redact_url(url.format(password))
