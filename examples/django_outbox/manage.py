"""A Django shop whose every committed order gets its workflow, whatever crashes.

python manage.py migrate --run-syncdb
python manage.py run_workflows &
python manage.py runserver
curl localhost:8000/orders -d email=ada@example.com -d total=42
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
