import json
import re
import select
import socket
import sys
from pathlib import Path

import pytest

from tiered._config.sources import Config
from tiered._tools.cli.main import main

SAMPLE = Path(__file__).with_name("sample.toml")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        return (main(["config", *map(str, arguments)]), *capsys.readouterr())

    return run


def test_json_gives_each_value_with_its_source(run, monkeypatch):
    monkeypatch.setenv("TIERED_NAMESPACES__PRODUCTS__MAX_LOADS", "8")
    status, out, _ = run(SAMPLE, "--json")
    report = json.loads(out)
    assert (status, report["version"], report["notes"]) == (0, 1, [])
    assert report["cache"]["prefix"] == {"value": "shop", "source": str(SAMPLE)}
    products = {
        name: tuple(each.values()) for name, each in report["namespaces"]["products"].items()
    }
    assert products["ttl"] == (1800, f"{SAMPLE} [defaults]")
    assert products["tiers"] == ("local", f"{SAMPLE} [namespaces.products]")
    assert products["max_loads"] == (8, "TIERED_NAMESPACES__PRODUCTS__MAX_LOADS")
    assert products["rebuild"] == ("wait", "default")


def test_the_printed_values_can_be_pasted_into_a_file(run, write):
    status, out, _ = run(SAMPLE)
    assert status == 0
    assert re.search(r'ttl = "30m" +# .*sample\.toml \[defaults\]', out)
    pasted = Config.from_file(write("\n".join(out.splitlines()[1:-1])))
    original = Config.from_file(SAMPLE)
    assert (pasted.cache, pasted.sections) == (original.cache, original.sections)
    for name in original.sections:
        assert pasted.namespace(name, {}) == original.namespace(name, {})


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_no_password_or_control_character_is_printed(run, write, options):
    path = write('url = "redis://app:hunter2@host/0"\nredis.password = "hunter2"')
    path = path.rename(path.with_name("\x1b[2J.toml"))
    status, out, _ = run(path, *options)
    assert status == 0
    assert "redis://app:***@host/0" in out
    assert "hunter2" not in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[defaults]\nttll = 5", "did you mean 'ttl'?"),
        ("url = 'http://host'", "unknown scheme"),
        ("url = 'redis://127.0.0.1:99999'", "port"),
        ("url = 'redis://127.0.0.1'\nredis.pasword = 'x'", "did you mean 'password'?"),
    ],
)
def test_a_wrong_file_exits_with_2(run, write, content, cause):
    status, out, err = run(write(content))
    assert (status, out) == (2, "")
    assert "tiered.toml" in err
    assert cause in err


def test_it_does_not_connect(run, write):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run(write(f"url = 'redis://127.0.0.1:{listener.getsockname()[1]}'"))[0] == 0
        assert select.select([listener], [], [], 0)[0] == []


def test_the_file_may_come_from_the_environment(run, monkeypatch):
    assert run()[0] == 2
    monkeypatch.setenv("TIERED_CONFIG", str(SAMPLE))
    assert run() == run(SAMPLE)


def test_notes(run, write):
    assert "the program will need TIERED_URL" in run(write(""))[2]
    report = json.loads(run(SAMPLE, "--json", "--namespace", "product")[1])
    assert report["namespaces"] == {"product": report["defaults"]}
    assert report["notes"] == ["nothing is set for 'product' itself, so it has the defaults"]


def test_named_code_runs_only_on_request(run, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("shop_hooks.py").write_text("open('imported', 'w').close()\ndef tags(key): ...")
    path = write("[namespaces.a]\ntags = 'shop_hooks:tags'")
    assert run(path)[0] == 0
    assert not Path("imported").exists()
    status, _, err = run(path, "--import")
    del sys.modules["shop_hooks"]
    assert status == 2
    assert "tags must be a function of (key, value)" in err
    assert Path("imported").exists()
