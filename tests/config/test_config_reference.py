import ast
import re
from dataclasses import MISSING
from pathlib import Path

import pytest

from tiered._config import settings
from tiered._config.settings import Bloom, CacheSettings, NamespaceSettings, settings_of
from tiered._config.sources import Config

PAGE = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("heading", "kind"),
    [
        ("Cache settings", CacheSettings),
        ("Namespace settings", NamespaceSettings),
        ("Bloom settings", Bloom),
    ],
)
def test_the_page_has_every_setting_with_its_default(heading, kind):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    documented = {
        name: MISSING if default == "required" else ast.literal_eval(default.strip("`"))
        for name, default in re.findall(r"^\| `(\w+)` \| (.+?) \|", section, re.MULTILINE)
    }
    assert documented.keys() == settings_of(kind).keys()
    for name, (default, check, _) in settings_of(kind).items():
        assert documented[name] is default or check(documented[name], name) == check(default, name)


def test_type_checkers_know_every_setting_as_a_keyword():
    assert settings.ConfigOptions.__optional_keys__ == settings_of(CacheSettings).keys()
    assert settings.NamespaceOptions.__optional_keys__ == settings_of(NamespaceSettings).keys()


def test_the_files_on_the_page_are_valid(write):
    blocks = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    assert blocks
    for block in blocks:
        assert Config.from_file(write(block)).sections
