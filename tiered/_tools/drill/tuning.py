"""The settings that a drill's nodes run with: the scenario's, or those of the user's file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tiered._base.errors import ConfigError
from tiered._config import units
from tiered._config.layers import CODE, NAMESPACE, Section
from tiered._config.settings import CacheSettings, NamespaceSettings
from tiered._config.sources import DEFAULT, Config
from tiered._config.spelling import suggestion
from tiered._tools.drill.judge.promises import Bounds
from tiered._tools.drill.plan import Plan

_CACHE = ("redis_timeout", "coherence_window", "recovery")
_SWITCHES = ("bloom", "stale_on")
_ENTRY_OVERHEAD = 2000
"""More bytes than a local entry takes beyond its value's text."""


@dataclass(frozen=True)
class Tuning:
    """Only settings that differ from the defaults. It holds no URL and none of the user's code.

    `bloom` and `stale_on` are switches: the shop supplies its own keys and its own exception.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @classmethod
    def from_file(cls, path: str, namespace: str | None) -> Self:
        config = Config.from_file(path)
        name = _choose(config.sections, namespace, path)
        cache = config.explain_cache()
        given = {
            key: each.value
            for key, each in ({key: cache[key] for key in _CACHE} | config.explain(name)).items()
            if each.source != DEFAULT
        }
        named = (*CODE, "ttl") if isinstance(given.get("ttl"), str) else CODE
        settings = {k: v for k, v in given.items() if k not in named and not k.startswith("bloom")}
        if not cache["enabled"].value:
            settings["enabled"] = False
        if given.get("stale_on"):
            settings["stale_on"] = True
        if any(key.startswith("bloom.") for key in given):
            settings["bloom"] = True
        if given.get("codec") == "json":
            settings["codec"] = "json"
        notes = [f"Settings of {f'the namespace {name!r}' if name else '[defaults]'} in {path}."]
        if code := [k for k in named if given.get(k) and k not in (*settings, "bloom.keys")]:
            notes.append(f"Left out, since they name your own code: {', '.join(code)}.")
        return cls(settings, tuple(notes))

    def changed(self, assignments: Sequence[str]) -> Self:
        """With each NAME=VALUE applied. Raises ConfigError for settings that cannot work."""
        settings = dict(self.settings)
        for assignment in assignments:
            name, equals, value = (part.strip().strip("\"'") for part in assignment.partition("="))
            if not equals:
                raise units.refusal("--set", "NAME=VALUE, such as tiers=redis", assignment)
            name = name.lower().replace("-", "_")
            settings[name] = _read(name, value)
        result = replace(self, settings=settings)
        result.effective()
        return result

    def outgrown_by(self, plan: Plan) -> Self:
        """With a local tier for a tenth of the keys, or it would hide what becomes of Redis's."""
        own, size = self.effective()[1], max(plan.keys // 10, 1)
        if own.tiers != "both" or own.local_size <= size:
            return self
        note = f"local_size is cut from {own.local_size:,} to a tenth of --keys."
        return replace(
            self, settings={**self.settings, "local_size": size}, notes=(*self.notes, note)
        )

    @property
    def cache(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name in _CACHE}

    @property
    def namespace(self) -> dict[str, Any]:
        others = _CACHE + _SWITCHES
        return {name: value for name, value in self.settings.items() if name not in others}

    def switched_on(self, name: str) -> bool:
        return bool(self.settings.get(name))

    def effective(self) -> tuple[CacheSettings, NamespaceSettings]:
        stale_on = (Exception,) if self.switched_on("stale_on") else ()
        return (
            CacheSettings(url="memory://", **self.cache),
            NamespaceSettings(**self.namespace, stale_on=stale_on),
        )

    def bounds(self, plan: Plan) -> Bounds:
        cache, own = self.effective()
        names = Bounds.__struct_fields__
        given: dict[str, Any] = {
            name: getattr(cache if name in _CACHE else own, name, None) for name in names
        }
        has_room = own.local_size >= plan.keys * 2 and own.local_bytes >= local_bytes_for(plan)
        given |= {
            "shares_loads": own.tiers != "local",
            "keeps_all": own.tiers != "redis" and has_room,
        }
        # None is no limit, and one that adapts ("auto") promises no number.
        return Bounds(**{name: each for name, each in given.items() if each not in (None, "auto")})


def local_bytes_for(plan: Plan) -> int:
    """A `local_bytes` that surely holds all the workload's keys."""
    return plan.keys * (2 * plan.value_size + _ENTRY_OVERHEAD)


def _choose(sections: Sequence[str], wanted: str | None, path: str) -> str | None:
    if wanted is None and len(sections) > 1:
        raise ConfigError(
            f"{path} has several namespaces: pick one of {', '.join(sections)} with --namespace"
        )
    if wanted is not None and wanted not in sections:
        hint = suggestion(wanted, sections) if sections else "leave --namespace out"
        raise ConfigError(f"{path} has no section for the namespace {wanted!r}; {hint}")
    return wanted or next(iter(sections), None)


def _read(name: str, value: str) -> object:
    if name in _SWITCHES:
        return units.flag(value, f"--set {name}")
    known = dict.fromkeys([*_CACHE, *_SWITCHES, *(n for n in NAMESPACE if n not in CODE)])
    if name not in known and (name, value) != ("codec", "json"):
        raise ConfigError(
            f"--set {name} is not a setting that drills take; {suggestion(name, known)}"
        )
    place = Section("cache" if name in _CACHE else "namespace", "--set", "--set ", "code")
    return place.read({name: value})[name].value
