import json
import os
from pathlib import Path

import pytest

from tiered._base.errors import ConfigError
from tiered._config import files
from tiered._config.settings import Bloom, NamespaceSettings
from tiered._config.sources import Config

SAMPLE = Path(__file__).with_name("sample.toml").read_text(encoding="utf-8")


@pytest.fixture
def load(write):
    def load(content="", **variables):
        return Config.from_file(write(content), environ=variables)

    return load


def everything(config):
    return config.cache, {name: config.namespace(name, {}) for name in config.sections}


def test_the_sample_file(load):
    cache, namespaces = everything(load(SAMPLE))
    assert (cache.prefix, cache.redis_timeout, cache.allow_drills) == ("shop", 0.3, True)
    assert cache.redis == {"max_connections": 50}
    shared = {"jitter": 0.25, "local_size": 50_000}
    assert namespaces == {
        "products": NamespaceSettings(
            ttl=1800,
            tiers="local",
            local_bytes=64_000_000,
            stale_ttl=None,
            stale_on=(TimeoutError, ConnectionError),
            copy=False,
            **shared,
        ),
        "prix.café": NamespaceSettings(ttl=90, rebuild="background", load_rate=1500.5, **shared),
    }


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("version", "\ufeffversion"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("version = 1", ""),
        ('"local"', '" Local "'),
        ('"300ms"', '"300 ms"'),
        ('"30m"', '"30 min"'),
        ('"64MB"', '"64 MB"'),
        ('"none"', '"None"'),
        ("= 50\n", '= "50"\n'),
        ("50000", "5e4"),
        ("90", "90.000"),
        ("false", '"No"'),
        ("ttl =", "TTL ="),
        ("local_size", "local-size"),
        ("[defaults]", "[Defaults]"),
        ('"prix.café"', '"prix"."café"'),
        ('["TimeoutError", "ConnectionError"]', '"TimeoutError, ConnectionError"'),
    ],
)
def test_a_file_as_people_save_and_type_it(load, clean, typed):
    assert clean in SAMPLE
    assert everything(load(SAMPLE.replace(clean, typed))) == everything(load(SAMPLE))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[namespaces.a]\nttll = 5", "[namespaces.a] ttll is not a setting; did you mean 'ttl'?"),
        ("[namespaces.a]\nttl = 0", "[namespaces.a] ttl must be a duration above zero"),
        ("[namespaces.a]\nttl = false", "[namespaces.a] ttl must be a duration"),
        ("[namespaces.a]\nttl = nan", "[namespaces.a] ttl must be a duration"),
        ("[namespaces.a]\nttl = 00:05:00", "[namespaces.a] ttl must be a duration"),
        ("[namespaces.a]\nttl = 1\nTTL = 2", "ttl is given twice"),
        ("[namespaces.a.bloom]\ncapacty = 5", "did you mean 'bloom.capacity'"),
        ("[namespaces.a.blom]\ncapacity = 5", '[namespaces."a.blom"] capacity is not a setting'),
        ('[namespaces."a.b"]\n[namespaces.a.b]', '[namespaces."a.b"] is given twice'),
        ('[namespaces.""]', "a namespace's name"),
        ("[namespaces]\nttl = 5", "namespaces.ttl must be a section"),
        ("[[namespaces]]\nname = 'a'", "single brackets"),
        ("[namespace.a]", "did you mean 'namespaces'"),
        ("[default]", "did you mean 'defaults'"),
        ("[products]\nttl = 5", "products is not a setting"),
        ("ttl = 5", "under [defaults]"),
        ("[defaults]\nprefix = 'a'", "at the top of the file"),
        ("[defaults]\nlocal_size = 10.000", "ambiguous"),
        ("[defaults]\nstale_on = ['TimeOutError']", "not 'TimeOutError'"),
        ("[defaults]\nstale_on = [5]", "names of built-in exceptions"),
        ("[defaults]\ntags = 'products'", '"package.module:name"'),
        ("[defaults.bloom]\ncapacity = 5", "cannot be a default"),
        ("[defaults]\nttl = 'none'\n[namespaces.a]\nrefresh_ahead = 0.5", "[defaults])"),
        ("version = 2\nnew_setting = 1", "a newer tiered"),
        ("[defaults]\n[Defaults]", "given twice"),
        ("version = 0", "version must be 1"),
        ("[defaults]\nttl = 5m", "line 2"),
        ("[defaults]\nttl = 5m\n", "text in quotes"),
        ("enabled = True\n", "lower case"),
        ("prefix =\xa0'shop'\n", "line 1, column 9"),
        ("prefix = 'shop'".encode("utf-16"), "save it as UTF-8"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="deep arrays"),
        pytest.param(f"[namespaces{'.a' * 500}]", "a namespace's name", id="deep tables"),
        pytest.param("recovery = " + "9" * 5000, "not valid TOML", id="long number"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_cause(load, tmp_path, content, cause):
    with pytest.raises(ConfigError) as caught:
        load(content)
    assert str(caught.value).startswith(str(tmp_path / "tiered.toml"))
    assert cause in str(caught.value)


def test_a_file_that_cannot_be_read(load, tmp_path, monkeypatch):
    for path in [tmp_path / "missing.toml", tmp_path]:
        with pytest.raises(ConfigError, match="cannot be read"):
            Config.from_file(path)
    for path in [None, "redis://:hunter2@host"]:
        with pytest.raises(ConfigError, match="path of a TOML file") as caught:
            Config.from_file(path)
        assert "hunter2" not in str(caught.value)
    monkeypatch.setattr(files, "MAX_CHARACTERS", 100)
    with pytest.raises(ConfigError, match="over the limit of 100 characters"):
        load(SAMPLE)


def test_a_syntax_error_does_not_quote_the_line(load):
    with pytest.raises(ConfigError, match="line 1") as caught:
        load("url = redis://:hunter2@host\n")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("last", range(6))
def test_later_sources_win(write, last):
    def upto(rank, value):
        return value if rank <= last else type(value)()

    path = write(upto(1, "[defaults]\nttl = 101\n") + upto(4, "[namespaces.a]\nttl = 104"))
    environ = upto(2, {"TIERED_DEFAULTS__TTL": "102"})
    environ |= upto(5, {"TIERED_NAMESPACES__A__TTL": "105"})
    config, code = Config.from_file(path, environ=environ), upto(3, {"ttl": 103})
    expected = [
        (300, "default"),
        (101, f"{path} [defaults]"),
        (102, "TIERED_DEFAULTS__TTL"),
        (103, "code"),
        (104, f"{path} [namespaces.a]"),
        (105, "TIERED_NAMESPACES__A__TTL"),
    ][last]
    assert config.explain("a", code)["ttl"] == expected
    assert config.namespace("a", code) == NamespaceSettings(ttl=expected[0])


def test_cache_settings_come_from_the_file_then_code_then_the_environment(write):
    path = write("url = ''\nprefix = 'file'\nrecovery = 1\nredis_timeout = 1\nredis.username = 'a'")
    environ = {
        "TIERED_URL": "redis://host",
        "TIERED_RECOVERY": "3",
        "TIERED_REDIS__PASSWORD": "0123",
        "TIERED_REDIS__MAX_CONNECTIONS": "8",
        "TIERED_REDIS__SSL_CHECK_HOSTNAME": "off",
    }
    cache = Config.from_file(path, {"recovery": 2, "redis_timeout": 2}, environ).cache
    assert (cache.url, cache.prefix) == ("redis://host", "file")
    assert (cache.redis_timeout, cache.recovery) == (2, 3)
    assert cache.redis == {
        "username": "a",
        "password": "0123",
        "max_connections": 8,
        "ssl_check_hostname": False,
    }


def test_only_a_file_brings_in_the_environment(write, monkeypatch):
    monkeypatch.setenv("TIERED_PREFIX", "outside")
    assert Config({"url": "memory://"}).cache.prefix == "tiered"
    assert Config.from_file(write("url = 'memory://'")).cache.prefix == "outside"


def test_a_wrong_value_is_refused_even_where_it_is_overridden(load):
    with pytest.raises(ConfigError, match="ttl must be"):
        load("[namespaces.a]\nttl = 5").namespace("a", {"ttl": "soon"})


def test_a_missing_or_empty_url_never_means_memory(load):
    with pytest.raises(ConfigError, match=r"tiered\.toml: url is missing.*TIERED_URL"):
        _ = load().cache
    with pytest.raises(ConfigError, match="TIERED_URL is empty"):
        _ = load("url = 'memory://'", TIERED_URL="").cache


def test_a_later_source_may_turn_a_feature_off(load):
    config = load(TIERED_NAMESPACES__A__STALE_TTL="0")
    code = {"rebuild": "background", "stale_on": OSError}
    assert config.namespace("a", code) == NamespaceSettings(stale_ttl=0)
    source = "stale_ttl in TIERED_NAMESPACES__A__STALE_TTL"
    assert config.explain("a", code)["rebuild"] == ("wait", source)


def test_absent_ttl_is_capped_by_the_ttl_that_wins(load):
    config = load("[defaults]\nttl = 1")
    assert config.explain(None)["absent_ttl"].value == 1
    assert config.namespace("a", {"ttl": 60}).absent_ttl == 30


@pytest.mark.parametrize(
    ("name", "spelled"),
    [("shop.top-ten", "SHOP_TOP_TEN"), ("__main__.f", "__MAIN___F"), ("bloom", "BLOOM")],
)
def test_variables_for_names_with_punctuation(load, name, spelled):
    config = load(**{f"TIERED_NAMESPACES__{spelled}__STALE_TTL": "None"})
    assert config.namespace(name, {}).stale_ttl is None
    assert not list(config.unopened([name]))


def test_a_variable_that_fits_two_namespaces_is_refused(load):
    config = load(TIERED_NAMESPACES__A_B__TTL="7")
    assert config.namespace("a.b", {}).ttl == config.namespace("a.b", {}).ttl == 7
    assert config.namespace("c.d", {}) == config.namespace("c-d", {})
    with pytest.raises(ConfigError, match=r"could mean the namespace 'a\.b' or 'a-b'"):
        config.namespace("a-b", {})


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("TIERED_ULR", "x", "did you mean 'URL'"),
        ("TIERED_REDIS_URL", "x", "did you mean 'URL'"),
        ("TIERED_REDIS_PASSWORD", "x", "TIERED_REDIS__PASSWORD"),
        ("TIERED_TTL", "5", "TIERED_DEFAULTS__TTL"),
        ("TIERED_ENABLED", "maybe", "true or false"),
        ("TIERED_NAMESPACES_A_TTL", "5", "two underscores"),
        ("TIERED_NAMESPACES__A__TLL", "5", "did you mean 'TTL'"),
        ("TIERED_NAMESPACES__A__TTL", "", "is empty"),
        ("TIERED_NAMESPACES__A__PREFIX", "a", "as TIERED_PREFIX"),
        ("TIERED_NAMESPACES__A__BLOOM__CAPACITY", "many", "whole number"),
    ],
)
def test_an_error_names_the_variable(load, variable, value, cause):
    with pytest.raises(ConfigError, match=f"^{variable} .*{cause}"):
        load(**{variable: value})


def test_variables_that_are_not_settings_are_left_alone(load):
    ours = "CONFIG REDIS_SERVER TEST_POSTGRES"
    kubernetes = "PORT SERVICE_HOST REDIS_PORT REDIS_SERVICE_PORT_TLS REDIS_PORT_6379_TCP_ADDR"
    variables = {f"TIERED_{name}": "x" for name in f"{ours} {kubernetes}".split()}
    assert everything(load(SAMPLE, **variables)) == everything(load(SAMPLE))


def test_code_is_named_in_a_file(load):
    config = load("""
        [namespaces.a]
        ttl = "builtins:len"
        fallback = "os.path:basename"
        tags = "operator:add"
        type = "pathlib:Path"
        vary_by = "os:getcwd"
        stale_on = ["json.JSONDecodeError", "OSError"]
        bloom = { keys = "os:listdir", capacity = 1e6, rebuild_every = "none" }
    """)
    found = config.namespace("a", {})
    assert (found.ttl, found.fallback, found.type) == (len, os.path.basename, Path)
    assert (found.tags("a", "b"), found.vary_by) == ("ab", os.getcwd)
    assert found.stale_on == (OSError, json.JSONDecodeError)
    assert found.bloom == Bloom(os.listdir, 10**6, rebuild_every=None)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("no_such_module:f", "cannot be imported"), ("os:nope", "nope"), ("os:sep", "a function")],
)
def test_named_code_is_imported_and_checked_when_its_namespace_opens(load, path, cause):
    config = load(f"[namespaces.a]\nfallback = '{path}'")
    assert config.explain("a")["fallback"].value == path
    with pytest.raises(ConfigError, match=rf"tiered\.toml: \[namespaces\.a\] fallback .*{cause}"):
        config.namespace("a", {})


def test_a_filter_from_code_can_be_resized_or_removed(load):
    code = {"bloom": Bloom(os.listdir, 10, error_rate=0.01)}
    config = load("[namespaces.a.bloom]\ncapacity = 99", TIERED_NAMESPACES__B__BLOOM="none")
    assert config.namespace("a", code).bloom == Bloom(os.listdir, 99, error_rate=0.01)
    assert config.namespace("b", code).bloom is None
    with pytest.raises(ConfigError, match=r"TIERED_NAMESPACES__A__BLOOM__CAPACITY: .*16 GiB"):
        load(TIERED_NAMESPACES__A__BLOOM__CAPACITY="1e10").namespace("a", {"bloom": Bloom(list, 1)})
    with pytest.raises(ConfigError, match=r"bloom\.capacity is set, but bloom\.keys is not"):
        config.namespace("a", {})


def test_sections_that_are_never_opened_are_reported(load):
    config = load("[namespaces.Products]\n[namespaces.users]", TIERED_NAMESPACES__ORDRS__TTL="5")
    assert config.sections == ("Products", "users", "ordrs")
    section, variable = config.unopened(["products", "users", "orders"])
    assert "tiered.toml: [namespaces.Products]" in section
    assert section.endswith("did you mean 'products'?")
    assert variable.startswith("TIERED_NAMESPACES__ORDRS__TTL")
    assert variable.endswith("did you mean 'orders'?")
    assert not list(config.unopened(config.sections))
