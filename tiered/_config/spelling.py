"""What a misspelled word was meant to be."""

from collections.abc import Collection


def nearest(word: str, choices: Collection[str], cutoff: float = 0.6) -> str | None:
    """The choice most like the word, whatever their letter case, if any is close."""
    from difflib import get_close_matches

    folded = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(word[:300].casefold(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggestion(word: str, choices: Collection[str], cutoff: float = 0.6) -> str:
    """The end of an error message: the nearest choice, or else all of them."""
    match = nearest(word, choices, cutoff)
    return f"did you mean {match!r}?" if match else f"the choices are {', '.join(choices)}"
