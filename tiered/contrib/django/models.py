"""The outbox's table."""

from django.db import models


class Outbox(models.Model):  # type: ignore[misc]
    id = models.CharField(max_length=32, primary_key=True)
    version = models.IntegerField()
    prefix = models.CharField(max_length=255)
    payload = models.BinaryField()
    created = models.FloatField()
    epoch = models.CharField(max_length=16)
    sent = models.FloatField()

    class Meta:
        db_table = "tiered_outbox"
        default_permissions = ()
        indexes = (models.Index(fields=["prefix", "epoch", "sent"], name="tiered_outbox_stamp"),)
