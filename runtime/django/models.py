"""The outbox table. It is not public."""

from django.db import models


class OutboxRow(models.Model):
    """A task that was enqueued, and whose run is not yet known to be in the store."""

    run_id: "models.CharField[str, str]" = models.CharField(max_length=128, unique=True)
    backend: "models.CharField[str, str]" = models.CharField(max_length=128)
    task: "models.CharField[str, str]" = models.CharField(max_length=128)
    # JSON, as text, since PostgreSQL's own type refuses NUL and NaN, and reorders keys.
    message: "models.TextField[str, str]" = models.TextField()

    objects: "models.Manager[OutboxRow]" = models.Manager()

    class Meta:
        db_table = "perdure_outbox"
        default_permissions = ()
