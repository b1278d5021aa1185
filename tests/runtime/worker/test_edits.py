"""A host runs one version of a module, whatever happens to the file."""

import importlib
import os
import sys

import pytest

from perdure import Workflow
from tests.runtime.worker.support import ONCE, cost, only
from tests.support import DEADLINE

FILES = {
    "shop_steps.py": (
        "import shop_prices\n"
        "def quote(ctx): return 'old', shop_prices.price()\n"
        "def tax(ctx):\n"
        "    import shop_taxes\n"
        "    return shop_taxes.rate()\n"
    ),
    "shop_prices.py": "def price(): return 'old'\n",
    "shop_taxes.py": "def rate(): return 'old'\nclass Form: version = 'old'\n",
}


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """The module `shop_steps`. The host has loaded its helpers too."""
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    importlib.import_module("shop_taxes")
    yield importlib.import_module("shop_steps")
    for name in FILES:
        del sys.modules[name.removesuffix(".py")]


def edit(file):
    file.write_text(file.read_text().replace("old", "edited"))


def assert_blocked_by(run, file):
    info = run.wait(DEADLINE)
    assert info.status == "blocked"
    assert f"{file} has been edited" in info.reason
    assert "restart the host" in info.reason
    assert cost(run) == (1, 0)


@pytest.mark.parametrize(
    ("step", "name", "expected"),
    [
        ("quote", "shop_steps", ("edited", "old")),
        ("quote", "shop_prices", ("old", "edited")),
        ("tax", "shop_taxes", "edited"),
    ],
    ids=["the step's module", "its helper", "a helper that the step imports"],
)
def test_an_edit_blocks_the_run_until_the_host_reloads_and_registers_it(
    open_system, shop, tmp_path, step, name, expected
):
    system = open_system(only(getattr(shop, step), retry=ONCE))
    edit(tmp_path / f"{name}.py")
    run = system.start(step)
    assert_blocked_by(run, tmp_path / f"{name}.py")
    importlib.reload(sys.modules[name])
    system.register(only(getattr(shop, step)))
    assert run.result(timeout=DEADLINE) == expected


def test_an_edit_is_noticed_that_came_before_the_registration(system, shop, tmp_path):
    file, workflow = tmp_path / "shop_prices.py", only(shop.quote, retry=ONCE)
    edit(file)
    run = system.start(workflow)
    assert_blocked_by(run, file)
    file.write_text(FILES[file.name])
    system.register(workflow)
    assert run.result(timeout=DEADLINE) == ("old", "old")


def test_registering_without_reloading_does_not_let_an_edit_in(open_system, shop, tmp_path):
    system = open_system(only(shop.quote))
    edit(tmp_path / "shop_steps.py")
    assert_blocked_by(system.start(only(shop.quote, retry=ONCE)), tmp_path / "shop_steps.py")


def test_the_edited_class_of_a_value_blocks_the_run(open_system, shop, tmp_path):
    system = open_system(only(lambda ctx: ctx.input.version, name="read", retry=ONCE))
    edit(tmp_path / "shop_taxes.py")
    run = system.start("<lambda>", sys.modules["shop_taxes"].Form())
    assert_blocked_by(run, tmp_path / "shop_taxes.py")


def test_a_touch_an_undone_edit_and_an_edit_of_an_unused_module_block_nothing(
    open_system, shop, tmp_path
):
    system = open_system(only(shop.quote))
    os.utime(tmp_path / "shop_steps.py", (1, 1))
    edit(tmp_path / "shop_prices.py")
    (tmp_path / "shop_prices.py").write_text(FILES["shop_prices.py"])
    edit(tmp_path / "shop_taxes.py")
    assert system.start("quote").result(timeout=DEADLINE) == ("old", "old")


def test_a_reloaded_helper_reaches_workflows_that_were_not_registered_again(
    open_system, shop, tmp_path
):
    system = open_system(only(shop.quote))
    edit(tmp_path / "shop_prices.py")
    run = system.start("quote")
    assert_blocked_by(run, tmp_path / "shop_prices.py")
    importlib.reload(shop.shop_prices)
    system.register(Workflow.sequence("another", [shop.tax]))
    assert run.result(timeout=DEADLINE) == ("old", "edited")


def test_a_follower_does_not_bring_an_edit_into_the_owners_workers(
    open_system, shop, hosts, directory, tmp_path
):
    system = open_system(only(shop.quote))
    edit(tmp_path / "shop_prices.py")
    follower = """
        import sys, shop_steps
        from perdure import ActorSystem, Workflow

        with ActorSystem(sys.argv[1]) as system:
            system.start(Workflow.sequence("lent", [shop_steps.quote]), id="lent").wait(30)
    """
    hosts.run(follower, directory)
    assert_blocked_by(system.run("lent"), tmp_path / "shop_prices.py")


def test_a_run_that_an_edit_blocked_can_be_resumed_once_that_is_undone(open_system, shop, tmp_path):
    system, file = open_system(only(shop.quote)), tmp_path / "shop_prices.py"
    edit(file)
    run = system.start("quote")
    assert_blocked_by(run, file)
    file.write_text(FILES[file.name])
    run.resume()
    assert run.result(timeout=DEADLINE) == ("old", "old")
