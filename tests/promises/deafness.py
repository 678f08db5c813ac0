"""A node that has yet to hear what the log holds."""


def deafen(cache):
    """It goes on trusting itself, as within its window. Returns a call that ends this."""
    follower = cache._node.follower

    async def no_news(call):
        return True

    follower.hear, follower.beat = lambda message: None, no_news
    assert cache.catch_up()  # A real heartbeat may have been under way.
    return lambda: delattr(follower, "beat")
