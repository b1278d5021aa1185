"""The backend in PostgreSQL. Only `address` may be imported where psycopg is not installed."""
