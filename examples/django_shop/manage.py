"""A Django shop whose every committed order is fulfilled, whatever crashes.

python manage.py migrate
python manage.py perdure serve &
gunicorn shop.wsgi --workers 2 &
curl localhost:8000/orders -d email=ada@example.com -d total=5000
curl localhost:8000/orders/1/approval -X POST
curl localhost:8000/orders/1
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
