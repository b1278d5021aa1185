import contextlib
import os
import signal
import sqlite3
import sys

from tests.support import DEADLINE, ROOT, eventually

EXAMPLE = ROOT / "examples" / "django_outbox"

# Places an order through the view, and dies before the start, after it, or not at all.
WEB_PROCESS = """
    import os, sys
    import django
    from django.test import Client

    django.setup()
    from shop import outbox

    def die(*_):
        os.kill(os.getpid(), 9)

    def place():
        form = {"email": "ada@example.com", "total": 42}
        assert Client().post("/orders", form, SERVER_NAME="localhost").status_code == 202

    if sys.argv[1] == "before the start":
        place()
        outbox.relay = die
    else:
        outbox.Outbox.delete = die
    place()
"""


def test_every_committed_order_is_fulfilled_once_whenever_the_web_process_dies(
    hosts, tmp_path, connect
):
    settings = {"DJANGO_SETTINGS_MODULE": "shop.settings", "SHOP_DATA": str(tmp_path)}
    environment = os.environ | settings | {"PYTHONPATH": str(EXAMPLE)}

    def manage(*arguments):
        return hosts.launch(sys.executable, EXAMPLE / "manage.py", *arguments, env=environment)

    def count(rows):
        with contextlib.closing(sqlite3.connect(tmp_path / "shop.sqlite3", DEADLINE)) as database:
            return database.execute(f"select count(*) from shop_{rows}").fetchone()[0]

    assert manage("migrate", "--run-syncdb").wait() == 0
    moments = "before the start", "after the start"
    web = [hosts.start(WEB_PROCESS, moment, env=environment) for moment in moments]
    assert [process.wait() for process in web] == [-signal.SIGKILL] * 2
    client = connect(tmp_path / "state")
    assert (count("order"), count("outbox"), len(list(client.runs()))) == (3, 2, 2)

    owner = manage("run_workflows")
    eventually(lambda: count("outbox") == 0)
    assert [run.result(timeout=DEADLINE) for run in client.runs()] == [None] * 3
    assert (count("order where confirmed"), count("invoice")) == (3, 3)
    owner.terminate()
    assert owner.wait(DEADLINE) == 0
