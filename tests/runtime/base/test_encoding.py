"""The bytes of values, as this release and the one before it write and read them."""

import pickle
import sys
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, make_dataclass

import msgspec
import pytest

from perdure import RunConflict, UnstorableValue
from perdure._base.values import MissingClass, decode, encode, looks_encoded, same_pickle
from perdure._inspect.preview import plain, preview
from tests.end_to_end.core.tools import echo, single
from tests.runtime.base import changing_classes


def as_released(value):
    """The bytes that 28c3fd9 stores."""
    return b"p" + pickle.dumps(value, 5)


def as_now(value):
    return encode("the value", value)


@pytest.fixture
def define(monkeypatch):
    """Defines a class of this module, or defines it again, from fields such as "id:int=0"."""

    def define(text, kind="frozen slots", name="Order"):
        fields = []
        for part in text.split():
            declared, _, default = part.partition("=")
            label, _, hint = declared.partition(":")
            fields.append((label, eval(hint or "object"), *([eval(default)] if default else [])))
        if kind == "struct":
            cls = msgspec.defstruct(name, fields)
        elif kind == "tuple":
            defaults = [f[2] for f in fields if len(f) == 3]
            cls = namedtuple(name, [f[0] for f in fields], defaults=defaults)
        else:
            cls = make_dataclass(name, fields, frozen="frozen" in kind, slots="slots" in kind)
        cls.__module__ = __name__
        monkeypatch.setattr(sys.modules[__name__], name, cls, raising=False)
        return cls

    return define


@pytest.mark.parametrize(
    ("kind", "before", "values", "after", "expected"),
    [
        ("frozen slots", "id city", (1, "P"), "id city", (1, "P")),
        ("frozen slots", "id:str city:str", (1, 2), "id:str city:str", (1, 2)),
        ("frozen slots", "id city", (1, "P"), "id city n=0", (1, "P", 0)),
        ("frozen slots", "id city", (1, "P"), "id:int n:int=0 city:str=''", (1, 0, "P")),
        ("frozen slots", "id city", (1, "P"), "id:int city:str='' n:int=0", (1, "P", 0)),
        ("frozen slots", "id n city", (1, 2.5, "P"), "id:int city:str", (1, "P")),
        ("slots", "id city", (1, "P"), "id n=0 city=''", (1, 0, "P")),
        ("plain", "id city", (1, "P"), "id n=field(default_factory=list) city=''", (1, [], "P")),
        ("tuple", "id city=''", (1, "P"), "id city='' n=0", (1, "P", 0)),
        ("struct", "id city=''", (1, "P"), "id city='' n=0", (1, "P", 0)),
        ("struct", "id city", (1, "P"), "id:int n:int=0 city:str=''", (1, 0, "P")),
    ],
)
def test_a_released_value_gets_the_defaults_that_are_certain(
    define, kind, before, values, after, expected
):
    stored = as_released(define(before, kind)(*values))
    changed = define(after, kind)
    assert decode(stored) == changed(*expected)


@pytest.mark.parametrize(
    "after", ["id:int coupon:str='' city:str=''", "id", "city:str id:int", "id coupon city"]
)
def test_a_released_value_that_may_have_shifted_is_refused(define, after):
    stored = as_released(define("id city")(1, "Paris"))
    define(after)
    with pytest.raises(MissingClass, match="Order has 2 values without names"):
        decode(stored)


@pytest.mark.parametrize("kind", ["struct", "tuple"])
def test_a_released_value_that_is_read_in_order_on_trust_is_logged_once(define, caplog, kind):
    stored = as_released([define("id city", kind)(1, "Paris")] * 2)
    define("id coupon='' city=''", kind)
    assert decode(stored) == decode(stored)
    [message] = caplog.messages
    assert "Order has fewer values" in message and "read as id, coupon" in message


def test_a_released_value_loads_without_a_field_that_has_no_default(define):
    stored = as_released(define("id", "plain")(1))
    define("id zone", "plain")
    assert vars(decode(stored)) == {"id": 1}


@dataclass
class Lazy:
    cache: dict = field(default_factory=dict)

    def __getstate__(self):
        return {"other": 1}


@pytest.mark.parametrize("write", [as_released, as_now])
def test_a_field_that_a_class_leaves_out_on_purpose_stays_out(write):
    assert vars(decode(write(Lazy()))) == {"other": 1}


def test_every_sample_loads_across_releases_while_its_class_is_unchanged():
    samples = changing_classes.samples()
    del samples["generic"], samples["class itself"]  # `pickle.dumps` cannot name `Page[Account]`
    old, new = as_released(samples), as_now(samples)
    assert decode(old) == decode(new) == pickle.loads(new[1:]) == samples
    assert new.endswith(old[1:]) and b"perdure" not in new
    assert looks_encoded(new)
    assert preview(new, 100_000) == preview(old, 100_000)


def test_a_repeated_input_is_known_by_its_pickle_unless_its_fields_differ(define):
    value = define("low high")(1, 2)
    old, new, other = as_released(value), as_now(value), as_now(type(value)(1, 3))
    assert same_pickle(old, new) and not same_pickle(old, other)
    assert not same_pickle(new, as_now(define("high low")(1, 2)))


@dataclass(eq=False)
class Incomparable:
    number: int


def test_a_start_is_safe_to_repeat_across_releases_though_its_input_has_no_equality(
    system, monkeypatch
):
    wf = single(echo)
    with monkeypatch.context() as released:
        released.setattr("perdure._base.values.dumps", as_released)
        run = system.start(wf, Incomparable(1), id="r")
    assert system.start(wf, Incomparable(1), id="r") == run
    with pytest.raises(RunConflict, match="another input"):
        system.start(wf, Incomparable(2), id="r")


def test_two_classes_that_became_one_never_trade_fields(define, monkeypatch):
    stored = as_now([define("a b")(1, 2), define("b a", name="Other")(2, 1)])
    monkeypatch.setattr(sys.modules[__name__], "Other", define("a b"))
    with pytest.raises(MissingClass, match="two classes"):
        decode(stored)


def test_a_released_named_tuple_loads_as_the_dataclass_that_it_became(define):
    stored = as_released(define("id city", "tuple")(1, "Paris"))
    changed = define("id=0 city=''", "plain")
    assert decode(stored) == changed(1, "Paris")


def test_a_class_that_became_a_named_tuple_is_refused(define):
    stored = as_now(define("id", "plain")(1))
    define("id=0", "tuple")
    with pytest.raises(MissingClass, match="another kind"):
        decode(stored)


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.5, None, "x"]},
        [0x9493, "“é”"] * 2000,
        "layouts",
        ["x" * 100_000, "y" * 100_000],
    ],
    ids=["small", "like an opcode", "like a header", "large"],
)
def test_plain_data_is_stored_as_it_was(value):
    assert as_now(value) == as_released(value)
    assert decode(as_now(value)) == plain(as_now(value)) == value


@pytest.mark.parametrize("part", [b"\x93" * 2**22, "x" * 2**22], ids=["bytes", "text"])
def test_a_large_value_is_copied_once_as_it_loads(part):
    stored = as_now([part, Lazy()])
    tracemalloc.start()
    try:
        assert decode(stored)[0] == part
        assert tracemalloc.get_traced_memory()[1] < 1.2 * len(part)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write", [as_released, as_now])
def test_a_value_that_is_cut_short_is_refused(write):
    stored = write([bytes(100_000), Lazy()])
    for size in (5, 30, 50_000, len(stored) - 3):
        with pytest.raises(UnstorableValue, match="cannot be unpickled"):
            decode(stored[:size])


def test_bytes_at_the_start_of_a_value_do_not_hide_its_classes(define):
    blob = pickle.dumps(Lazy) * 50
    stored = as_released((blob, define("id", "plain")(1)))
    changed = define("id tags=field(default_factory=list)", "plain")
    assert decode(stored) == (blob, changed(1))
    assert decode(as_now(blob)) == blob


class Nested:
    def __reduce__(self):
        return decode, (as_now([Lazy()]),)


def test_one_encoding_leaves_nothing_in_another():
    with pytest.raises(UnstorableValue):
        as_now([Lazy(), lambda: None])
    with ThreadPoolExecutor(4) as pool:
        stored = list(pool.map(lambda n: as_now([n, Nested()]), range(200)))
    assert [(n, type(inner)) for n, [inner] in map(decode, stored)] == [
        (n, Lazy) for n in range(200)
    ]
    assert as_now([1]) == as_released([1])
