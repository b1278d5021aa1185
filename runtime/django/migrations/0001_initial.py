"""Creates the outbox table."""

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("run_id", models.CharField(max_length=128, unique=True)),
                ("backend", models.CharField(max_length=128)),
                ("task", models.CharField(max_length=128)),
                ("message", models.TextField()),
            ],
            options={"db_table": "perdure_outbox", "default_permissions": ()},
        ),
    )
