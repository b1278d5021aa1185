"""A committed dump of version 1 of the schema opens, and its runs finish."""

import json

import pytest

from perdure._cli.main import main
from tests.compatibility.test_format_2 import *  # noqa: F403
from tests.fixtures import format_2
from tests.support import DEADLINE


@pytest.fixture
def store(postgres_url):
    return format_2.restore(postgres_url)


def test_its_inbox_is_applied_and_its_refusals_are_listed(system, store, capsys):
    assert system.run("in the inbox").wait(DEADLINE).status == "waiting"
    assert main(["--dir", store, "refused", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["run"] == "refused"
