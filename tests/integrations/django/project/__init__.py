"""An app whose tasks and workflows report what they see."""

import json
import os

import django

from tests.support import Signals

if django.VERSION >= (6, 0):
    from django import tasks as api
    from django.tasks.exceptions import InvalidTask
else:
    import django_tasks as api
    import django_tasks.signals  # noqa: F401
    from django_tasks.exceptions import InvalidTaskError as InvalidTask

__all__ = ["InvalidTask", "api", "signals"]


def signals():
    return Signals(json.loads(os.environ["TEST_PROJECT"])["signals"])
