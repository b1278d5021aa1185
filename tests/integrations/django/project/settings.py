"""The settings of the tests' project. Its processes share them through the environment."""

import json
import os

from perdure import Queue

GIVEN = json.loads(os.environ["TEST_PROJECT"])

DATABASES = {"default": GIVEN["database"]}
INSTALLED_APPS = ["perdure.django", "tests.integrations.django.project"]
SECRET_KEY = "none"
TASKS = {
    "default": {
        "BACKEND": "perdure.django.Backend",
        "QUEUES": ["default", "narrow", "wide"],
        "OPTIONS": {
            "STORE": GIVEN["store"],
            "LIMITS": [Queue("narrow", concurrency=1)],
            "WORKFLOWS": ["tests.integrations.django.project.workflows.survey"],
        },
    }
}
