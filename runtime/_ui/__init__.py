"""The dashboard: a Starlette app over a `Client`. All but `dashboard.py` needs the extra `ui`."""
