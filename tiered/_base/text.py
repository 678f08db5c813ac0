"""Users' text, made safe for a log line or a terminal."""


def printable(text: str) -> str:
    """The text with control characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
