"""Settings for trying the example on one machine."""

import os
from pathlib import Path

DATA = Path(os.environ.get("SHOP_DATA", ".")).absolute()
PERDURE_DIR = DATA / "state"

ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA / "shop.sqlite3",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},  # several processes write
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.urls"
