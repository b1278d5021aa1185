"""A Django app, with a backend for Django's Tasks API and the command `manage.py perdure`."""

from perdure.django._backend import Backend

__all__ = ["Backend"]
