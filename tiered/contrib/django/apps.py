"""The app that holds the outbox's table."""

from django.apps import AppConfig


class TieredConfig(AppConfig):  # type: ignore[misc]
    name = "tiered.contrib.django"
    label = "tiered"
    verbose_name = "tiered"
