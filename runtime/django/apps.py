"""The app's configuration."""

from django.apps import AppConfig


class PerdureConfig(AppConfig):
    """Its label would otherwise be "django"."""

    name = "perdure.django"
    label = "perdure"
    default_auto_field = "django.db.models.BigAutoField"
