"""The system checks."""

import sys

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.test import modify_settings, override_settings

from perdure import PostgresStore, Queue
from tests.integrations.django.conftest import APP

URL = "postgresql://app@127.0.0.1:1/shop"


def entry(queues=("default",), **options):
    options = {"STORE": "/srv/state"} | options
    return {"BACKEND": "perdure.django.Backend", "QUEUES": queues, "OPTIONS": options}


def reported(**backends):
    with override_settings(TASKS=backends):
        return [
            (message.id.removeprefix("perdure."), message.msg) for message in checks.run_checks()
        ]


class NoOutbox:
    def allow_migrate(self, db, app_label, **_):
        return app_label != "perdure"


def test_good_settings_pass_and_open_no_store(project, directory):
    assert checks.run_checks() == []
    assert reported(default=entry(STORE=URL)) == []
    schemas = {name: entry(STORE=PostgresStore(URL, name)) for name in ("default", "other")}
    assert reported(**schemas) == []
    assert not directory.exists()


def test_the_migration_matches_the_model(project):
    call_command("makemigrations", "perdure", check=True, dry_run=True, verbosity=0)


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"BACKEND": "perdure.django.Backend"}, "E002", "STORE must be a directory or"),
        (entry() | {"OPTIONS": []}, "E002", "OPTIONS must be a dict"),
        (entry(STORE=""), "E002", "STORE must be"),
        (entry(STORE="redis://:secret@cache"), "E002", "not a redis:// one"),
        (entry(WORKERS=3), "E002", "no option 'WORKERS'"),
        (entry(DATABASE="replica"), "E002", "a key of DATABASES"),
        (entry(queues="default"), "E002", "QUEUES must be a list"),
        (entry(WORKFLOWS="shop.order"), "E002", "a list of dotted paths"),
        (entry(LIMITS={"default": 4}), "E002", "a list of perdure.Queue"),
        (entry(RETRY=3), "E002", "a perdure.Retry"),
        (entry(TIMEOUT=0), "E002", "a positive number"),
        (entry(SYSTEM={"worker": 3}), "E002", "'worker', which is none of workers"),
        (entry(WORKFLOWS=[f"{APP}.workflows.missing"]), "E003", "cannot be imported"),
        (entry(WORKFLOWS=[f"{APP}.workflows.remember"]), "E003", "is not a workflow"),
        (entry(SYSTEM={"on_failure": "nowhere.alert"}), "E003", "cannot be imported"),
        (entry(LIMITS=[Queue("mail", 1)]), "E004", "not in QUEUES"),
        (entry(LIMITS=[Queue("default", 1), Queue("default", 2)]), "E004", "twice"),
        (entry(STORE=__file__), "E007", "is a file"),
        (entry(STORE="state"), "W001", "relative path"),
    ],
)
def test_a_bad_setting_is_reported(project, settings, code, words):
    [(found, message)] = reported(default=settings)
    assert found == code and words in message and "secret" not in message


def test_so_is_one_that_does_not_fit_the_others(project, monkeypatch):
    with modify_settings(INSTALLED_APPS={"remove": "perdure.django"}):
        assert [code for code, _ in reported(default=entry())] == ["E001"]
    assert [code for code, _ in reported(default=entry(), other=entry())] == ["E005"] * 2
    with override_settings(DATABASE_ROUTERS=[NoOutbox()]):
        assert [code for code, _ in reported(default=entry())] == ["E006"]
    same = reported(default=entry(STORE=URL), other=entry(STORE=PostgresStore(URL)))
    assert [code for code, _ in same] == ["E005"] * 2
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "perdure[postgres]" in reported(default=entry(STORE=URL))[0][1]


def test_a_server_that_runs_no_checks_gets_the_same_message(tasks):
    refused = pytest.raises(ImproperlyConfigured, match=r"TASKS\['default'\]: RETRY must be")
    with override_settings(TASKS={"default": entry(RETRY=3)}), refused:
        tasks.echo.enqueue()
