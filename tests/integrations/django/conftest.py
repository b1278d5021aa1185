"""One Django project in the tests' own process, which gets a new database and store each time."""

import importlib
import json
import sys

import django.apps
import pytest
from django.core.management import call_command
from django.db import connections
from django.test import override_settings

from tests.support import eventually

APP = "tests.integrations.django.project"


def finished(result):
    eventually(lambda: result.refresh() or result.is_finished)
    return result


def value_of(result):
    assert finished(result).errors == []
    return result.return_value


@pytest.fixture
def place():
    """Where the project's database and the store are. `tests/postgres` has the other places."""
    return "sqlite and a directory"


@pytest.fixture
def database_options():
    return {}


@pytest.fixture
def project(request, place, database_options, tmp_path, directory, signals, monkeypatch):
    """Gives the settings module."""
    url = request.getfixturevalue("postgres_url") if "postgres" in place else None
    if place.startswith("sqlite"):
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db.sqlite3")}
        database["OPTIONS"] = {"timeout": 30, "init_command": "PRAGMA journal_mode=WAL"}
    else:
        from psycopg.conninfo import conninfo_to_dict

        parts = conninfo_to_dict(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.pop("dbname")}
        database["OPTIONS"] = parts
    store = str(directory) if "directory" in place else url
    if place == "two postgres databases":
        postgres = request.getfixturevalue("postgres")
        store = postgres.create_database()
        request.addfinalizer(lambda: postgres.drop_database(store))
    given = {"database": database | database_options, "store": store}
    monkeypatch.setenv("TEST_PROJECT", json.dumps(given | {"signals": str(signals.folder)}))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", f"{APP}.settings")
    sys.modules.pop(f"{APP}.settings", None)
    settings = importlib.import_module(f"{APP}.settings")
    if not django.apps.apps.ready:
        django.setup()
    connections.settings = connections.configure_settings(settings.DATABASES)
    connections["default"] = connections.create_connection("default")
    importlib.import_module(APP)  # whose Tasks API follows changes of settings
    with override_settings(TASKS=settings.TASKS):
        call_command("migrate", run_syncdb=True, verbosity=0)
        yield settings
    connections.close_all()


@pytest.fixture
def tasks(project, backend):
    return importlib.import_module(f"{APP}.tasks")


@pytest.fixture
def backend(project, nothing_leaks):
    backend = importlib.import_module(APP).api.task_backends["default"]
    yield backend
    backend.client.close()


@pytest.fixture
def serve(backend):
    systems = []

    def serve(*workflows, **options):
        systems.append(backend.open_system(workflows, **{"workers": 2} | options))
        return systems[-1]

    yield serve
    for system in systems:
        system.close(0)


@pytest.fixture
def notes(tasks):
    return lambda: list(tasks.Note.objects.order_by("pk").values_list("text", flat=True))


@pytest.fixture
def outbox(project):
    return django.apps.apps.get_model("perdure", "OutboxRow").objects
