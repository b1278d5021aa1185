"""The shop in examples/, which runs as three replicas."""

import re
import sys

import psycopg
import pytest

import perdure
from tests.support import ROOT

ORDERS = 60


@pytest.mark.timeout(300)
def test_the_shop_loses_its_owner_under_load_and_finishes_every_order(hosts, postgres_url):
    script = ROOT / "examples/replicated_shop/failover.py"
    demo = hosts.launch(sys.executable, script, postgres_url, "--orders", ORDERS)
    output, _ = demo.communicate()

    assert demo.returncode == 0, output
    killed, successor = re.findall(r"process (\d+)", output)
    assert killed != successor
    with psycopg.connect(postgres_url) as database:
        paid = database.execute("SELECT order_id, amount FROM payments ORDER BY 1").fetchall()
        shipped = "SELECT id, total FROM orders WHERE parcel IS NOT NULL ORDER BY 1"
        assert database.execute(shipped).fetchall() == paid
    with perdure.connect(postgres_url) as client:
        assert client.count(status="completed") == client.count() == len(paid) == ORDERS
