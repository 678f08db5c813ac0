"""Reads settings from TIERED_ variables."""

import re
from collections.abc import Mapping

from tiered._base.errors import ConfigError
from tiered._base.text import printable
from tiered._config.files import Document
from tiered._config.layers import Layer, Scope, Section

_PREFIX = "TIERED_"
# The command's and the test rig's own variables, and those that Kubernetes and Docker set in every
# container for a service named tiered or tiered-something.
_NOT_SETTINGS = (
    r"CONFIG|REDIS_SERVER|TEST_.*"
    r"|(?!.*__)(.*_)?(SERVICE_HOST|SERVICE_PORT(_.*)?|PORT(_\d+_(TCP|UDP|SCTP).*)?)"
)


def variable_name(namespace: str) -> str:
    """A namespace as it is spelled in a variable: "shop.top-ten" is SHOP_TOP_TEN."""
    return re.sub(r"\W", "_", namespace.upper())


def read_environment(environ: Mapping[str, str]) -> Document:
    """Check every TIERED_ variable. Namespaces are keyed by `variable_name`."""
    document = Document()
    for variable in sorted(name for name in environ if name.upper().startswith(_PREFIX)):
        rest, value = printable(variable.upper().removeprefix(_PREFIX)), environ[variable]
        if re.fullmatch(_NOT_SETTINGS, rest):
            continue
        layer, scope, key = _destination(document, rest)
        place = Section(scope, "", _PREFIX + rest.removesuffix(key), "environment")
        name = key.lower().replace("__", ".")
        if name.startswith("redis."):
            layer |= place.read({name: value})  # a password may be empty, or end in a space
        elif value.strip() or name == "url":
            layer |= place.read({name: value.strip()})
        else:
            raise ConfigError(f'{_PREFIX}{rest} is empty: unset it, or give a value or "none"')
    return document


def _destination(document: Document, rest: str) -> tuple[Layer, Scope, str]:
    """The layer that a variable belongs to, and the part of its name that is the setting."""
    if rest.startswith("DEFAULTS__"):
        return document.defaults, "defaults", rest.removeprefix("DEFAULTS__")
    # From the right, since a namespace's name may hold two underscores itself.
    if match := re.fullmatch(r"NAMESPACES__(.+?)__((?:BLOOM__)?[^_]+(?:_[^_]+)*)", rest):
        return document.namespaces.setdefault(variable_name(match[1]), {}), "namespace", match[2]
    if rest.startswith(("NAMESPACE", "DEFAULT")):
        raise ConfigError(
            f"{_PREFIX}{rest} is not a setting; write TIERED_NAMESPACES__NAME__SETTING or "
            "TIERED_DEFAULTS__SETTING, with two underscores between the parts"
        )
    return document.cache, "cache", rest
