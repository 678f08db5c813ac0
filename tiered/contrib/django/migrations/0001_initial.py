from django.db import migrations, models


class Migration(migrations.Migration):  # type: ignore[misc]
    initial = True

    operations = (
        migrations.CreateModel(
            name="Outbox",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("version", models.IntegerField()),
                ("prefix", models.CharField(max_length=255)),
                ("payload", models.BinaryField()),
                ("created", models.FloatField()),
                ("epoch", models.CharField(max_length=16)),
                ("sent", models.FloatField()),
            ],
            options={
                "db_table": "tiered_outbox",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["prefix", "epoch", "sent"], name="tiered_outbox_stamp")
                ],
            },
        ),
    )
