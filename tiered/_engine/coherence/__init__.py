"""How a node hears of invalidations, sends its own, and knows how far to trust itself."""
