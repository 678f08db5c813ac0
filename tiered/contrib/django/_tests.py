"""Tells when Django's test runner, or pytest-django, has set its environment up."""

import sys
from collections.abc import Callable
from importlib import import_module

_UTILS = "django.test.utils"


def is_testing() -> bool:
    return hasattr(getattr(sys.modules.get(_UTILS), "_TestState", None), "saved_data")


def when_tests_begin(callback: Callable[[], None]) -> None:
    """Django has no signal for it. `setup_test_environment` first sets a field of `_TestState`."""
    utils = vars(import_module(_UTILS))

    class State:
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            callback()

    if is_testing():
        callback()
    else:
        utils["_TestState"] = State()
