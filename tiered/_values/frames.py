"""Finds the frames around a local definition, whose variables its annotations may name."""

import sys
from types import FrameType
from typing import Any


def enclosing_frames(qualname: str, module: dict[str, Any]) -> list[FrameType]:
    """Those of this thread, innermost first. `module` is the definition's globals."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is module and qualname.startswith(frame.f_code.co_qualname + "."):
            frames.append(frame)
        frame = frame.f_back
    return frames
