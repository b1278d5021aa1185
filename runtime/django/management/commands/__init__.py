"""The command `manage.py perdure`."""
