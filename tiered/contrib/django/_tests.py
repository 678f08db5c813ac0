"""Whether Django's test runner, or pytest-django, has set its environment up."""

import sys


def is_testing() -> bool:
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")
