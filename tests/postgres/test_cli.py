"""What the command line does only with a URL. Its other tests run here with --on-postgres."""

import pytest

from perdure import PostgresStore
from tests.postgres.flows import double, query
from tests.runtime.cli.conftest import cli, launch  # noqa: F401
from tests.support import DEADLINE

# ruff: noqa: F811


@pytest.fixture
def directory(postgres_url):
    return postgres_url


def test_a_schema_that_has_no_store_is_an_error_and_is_not_created(cli, postgres, postgres_url):
    ended = cli("ls", "--schema", "shpo")
    assert ended.is_error(3, "no store in schema 'shpo'") and postgres.password not in ended.err
    assert query(postgres_url, "SELECT 1 FROM pg_namespace WHERE nspname = 'shpo'") == []


def test_no_mistake_shows_the_password(cli, postgres, postgres_url, system):
    wrong = postgres_url.replace("@", "x@")
    for arguments in (["ls", postgres_url], [postgres_url], ["--dir", wrong, "ls"]):
        ended = cli(*arguments)
        assert ended.code and postgres.password not in ended.out + ended.err


def test_a_store_is_copied_both_ways_verified_and_compacted(
    cli, open_system, postgres, postgres_url, tmp_path
):
    with open_system(path=tmp_path / "first") as system:
        system.start(double, 1, id="a").result(timeout=DEADLINE)
    there = cli("--dir", tmp_path / "first", "--schema", "shop", "backup", postgres_url)
    assert "schema 'shop'" in there.out and postgres.password not in there.out
    assert cli("--schema", "shop", "verify", "--json").data["runs"] == 1
    assert cli("--schema", "shop", "compact", "--json").data["bytes_after"] > 0
    assert cli("--schema", "shop", "backup", tmp_path / "last").code == 0
    assert open_system(path=tmp_path / "last").run("a").result() == 2


def test_serve_is_one_more_replica(launch, open_system, postgres_url):
    system = open_system(path=PostgresStore(postgres_url, "shop"))
    served = launch("serve", "tests.postgres.flows:ALL", "--schema", "shop")
    assert served.stdout.readline().startswith("serving")
    assert system.start("double", 4).result(timeout=DEADLINE) == 8
    served.terminate()
    assert served.wait(DEADLINE) == 0
