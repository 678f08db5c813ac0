"""How keys and call arguments become text."""
