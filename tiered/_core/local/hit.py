"""The local hit, as source text: a decorator's wrapper inlines it, to spare a Python call.

It runs once `$entry` has been found in the index of the tier `$local`. It returns the value, or
falls through on a miss. `$` marks its own names, which a wrapper has to keep from its parameters'.
"""

import textwrap
from collections.abc import Callable, Hashable
from typing import Any

MISS: Any = object()

# Once for a wrapper, ahead of `CHECKS`.
SETUP = "$clock, $health, $loading = $local.clock, $local.health, $local.loading"
# Calling `$clock.now()` in one step would look for a method first, which is slower.
CHECKS = """\
$now = $clock.now
$now = $now()
if $now < $entry.fresh_until and $now < $health.trusted_until and (
    $loading() is None or $health in $loading().passes
):
    if $entry.used is ...:
        $local.hits += 1.0
        return $entry.value
    $item = $entry.tags
    if $item is None or $item.checked == $local.tags.version or $local.tags.check($item):
        $local.hits += 1.0
        $now = $entry.thaw
        if not $entry.used:
            $entry.used = ... if $now is None and $item is None else True
        return $entry.value if $now is None else $now($entry.value)
"""
_METHOD = f"""\
def hit($local, alias):
    $entry = $local.index.get(alias)
    if $entry is not None:
        {SETUP}
{textwrap.indent(CHECKS, " " * 8)}
    return MISS
"""

_scope: dict[str, Any] = {"MISS": MISS}
exec(compile(_METHOD.replace("$", ""), "<tiered.hit>", "exec"), _scope)
hit: Callable[[Any, Hashable], Any] = _scope["hit"]
