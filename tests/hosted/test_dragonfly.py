"""Dragonfly gives a script the reply of ZSCORE as a number, where Redis gives a string."""

from tiered._store.redis import scripts

SCORES_AS_NUMBERS = b"""
local function numeric(call)
  return function(command, ...)
    local reply = call(command, ...)
    return command == 'ZSCORE' and type(reply) == 'string' and tonumber(reply) or reply
  end
end
local own = {call = numeric(redis.call), pcall = numeric(redis.pcall)}
local redis = setmetatable(own, {__index = redis})
"""


def test_entries_last_and_floors_hold(server, node, monkeypatch):
    # Redis knows none of these by the digest that tiered asks for, so it is sent the text.
    for digest, source in scripts.SOURCES.items():
        monkeypatch.setitem(scripts.SOURCES, digest, SCORES_AS_NUMBERS + source)
    cache, loads = node(server.url), []

    def read(cache):
        prices, pages = (cache.namespace(name, tiers="redis") for name in ("prices", "pages"))
        return pages.get_or_load(1, lambda key: loads.append(prices.get(1)) or 1, tags=["all"])

    for other in range(2, 5):
        read(cache)
        cache.namespace("prices").invalidate(other)
        cache.invalidate_tags(other)
    read(node(server.url))
    assert len(loads) == 1
    for end in (
        lambda: cache.invalidate_tags("all"),
        lambda: cache.namespace("prices").invalidate(1),
    ):
        end()
        read(node(server.url))
    assert len(loads) == 3
