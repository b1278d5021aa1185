"""Settings for trying the example on one machine. It has no log-in, so keep it on loopback.

It uses SQLite and a directory, under SHOP_DATA. With SHOP_DATABASE, a URL, both are in PostgreSQL.
"""

import os
from datetime import timedelta
from pathlib import Path

from perdure import Queue

DATA = Path(os.environ.get("SHOP_DATA", Path(__file__).parent.parent)).absolute()

if url := os.environ.get("SHOP_DATABASE"):
    from psycopg.conninfo import conninfo_to_dict

    parts = conninfo_to_dict(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.pop("dbname")}
    database["OPTIONS"] = parts
else:
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA / "shop.sqlite3"}
    database["OPTIONS"] = {"transaction_mode": "IMMEDIATE", "timeout": 20}  # many processes write

TASKS = {
    "default": {
        "BACKEND": "perdure.django.Backend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {
            "STORE": url or DATA / "example-state",
            "LIMITS": [Queue("mail", concurrency=4)],
            "SYSTEM": {"workers": 4, "retention": timedelta(days=30)},
        },
    }
}

ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
DATABASES = {"default": database}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["perdure.django", "shop"]
ROOT_URLCONF = "shop.urls"
SECRET_KEY = "this example signs nothing"
