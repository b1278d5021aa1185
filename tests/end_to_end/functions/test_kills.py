"""Functions whose host is killed."""

import pytest

ORDER = """
    import asyncio

    def refund(receipt, name):
        hang_once(f"undo {name}")

    @activity(undo=refund)
    def charge(name):
        signals.set(f"key of {name}", current().idempotency_key)
        hang_once(name)
        return name.upper()

    @activity
    async def charge_async(name):
        return await asyncio.to_thread(charge, name)

    @workflow
    def plain():
        return [charge("a"), current().sleep(0), charge("b"), charge("c")]

    @workflow
    async def branches():
        first = await charge_async("a")
        return [first, None, *await asyncio.gather(charge_async("b"), charge_async("c"))]

    @workflow
    def fails():
        plain.__wrapped__()
        return Fail("no courier")

    workflows = [plain, branches, fails]
"""


def host_of(crashing_host, workflow):
    return crashing_host(f"{ORDER}\n    begin = lambda system: system.start({workflow}, id='one')")


@pytest.mark.parametrize("workflow", ["plain", "branches"])
def test_only_the_call_that_was_running_is_repeated_and_under_its_key(
    crashing_host, signals, workflow
):
    host = host_of(crashing_host, workflow)
    host.kill_at("a")
    host.kill_at("b")
    signals.set("c")
    assert host.finish() == "['A', None, 'B', 'C']"
    keys = [signals.values(f"key of {name}") for name in "abc"]
    assert [len(set(each)) for each in keys] == [1, 1, 1] and len({each[0] for each in keys}) == 3
    assert len(keys[0]) == len(keys[1]) == 2


def test_clean_up_goes_on_from_the_undo_that_was_running(crashing_host, signals):
    for name in ("a", "b", "c", "undo a", "undo c"):
        signals.set(name)
    host = host_of(crashing_host, "fails")
    host.kill_at("undo b")
    source = (
        "def begin(system):\n        system.run('one').wait()\n        return system.run('one')"
    )
    assert "no courier" in crashing_host(f"{ORDER}\n    {source}").finish()
    assert [signals.count(f"undo {name}") for name in "abc"] == [2, 2, 2]
    assert [signals.count(f"key of {name}") for name in "abc"] == [1, 1, 1]
