"""Stored values are shown from their bytes alone, in bounded time whatever they hold."""

import collections
import datetime
import enum
import functools
import json
import pickle
import random
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pytest

from perdure import ErrorInfo
from perdure._base.values import encode
from perdure._inspect.preview import plain, preview
from perdure.storage.schema.values import PICKLE, encode_error, encode_list, encode_plain


class Size(enum.IntEnum):
    LARGE = 3


@dataclass
class Order:
    @dataclass
    class Line:
        sku: str

    lines: list


@dataclass(slots=True)
class Slotted:
    x: int
    y: str


@dataclass(frozen=True, slots=True)
class Frozen:
    x: int
    y: str


class Both(Slotted):
    def __init__(self):
        super().__init__(1, "a")
        self.extra = True


class Point(NamedTuple):
    x: int
    y: int


class Calls:
    """Unpickling it calls a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def stored(value):
    return encode("the value", value)


def shown(value, limit=2000):
    return preview(stored(value), limit)


def doubled(kind, times):
    return functools.reduce(lambda part, _: kind((part, part)), range(times), "leaf")


def random_data(rng, depth=4):
    scalars = [None, True, False, rng.getrandbits(rng.choice([4, 12, 30, 90])) - 9, rng.random()]
    scalars += ["é\n'\x1b" * rng.choice([0, 1, 70]), rng.randbytes(rng.choice([0, 3, 300]))]
    kind = rng.choice([None, list, tuple, dict]) if depth else None
    if kind is None:
        return rng.choice(scalars)
    parts = [random_data(rng, depth - 1) for _ in range(rng.randrange(5))]
    parts += parts[:1]
    return {f"k{i}": part for i, part in enumerate(parts)} if kind is dict else kind(parts)


def test_plain_data_is_shown_as_repr_shows_it():
    rng = random.Random(1)
    odd = [set(), {1}, frozenset(), frozenset({2}), (1,), bytearray(b"a"), list(range(2500))]
    for value in [*odd, {(1, 2): None}, *(random_data(rng) for _ in range(200))]:
        assert shown(value, 10**7) == repr(value)


NOON = datetime.datetime(2030, 1, 2, 12)
WEST = datetime.timezone(datetime.timedelta(hours=-5))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Order([Order.Line("a")]), "Order(lines=[Order.Line(sku='a')])"),
        (Slotted(1, "a"), "Slotted(x=1, y='a')"),
        (Frozen(1, "a"), "Frozen(1, 'a')"),
        (Both(), "Both(extra=True, x=1, y='a')"),
        (Point(1, 2), "Point(1, 2)"),
        (Order, "Order"),
        (KeyError("a"), "KeyError('a')"),
        (collections.OrderedDict(a=1), "OrderedDict('a': 1)"),
        (collections.deque([1, 2]), "deque(1, 2)"),
        (Decimal("1.50"), "Decimal('1.50')"),
        (uuid.UUID(int=1), "UUID('00000000-0000-0000-0000-000000000001')"),
        (NOON.date(), "date('2030-01-02')"),
        (NOON.time(), "time('12:00:00')"),
        (NOON.replace(tzinfo=WEST), "datetime('2030-01-02T12:00:00-05:00')"),
        (NOON.replace(tzinfo=ZoneInfo("UTC")), "datetime('2030-01-02T12:00:00', ZoneInfo('UTC'))"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_object_is_shown_by_its_class_and_contents(value, text):
    assert shown(value) == text


def test_an_enum_is_shown_by_whichever_of_name_and_value_this_python_pickles():
    assert shown({Size.LARGE: 1}) in ("{Size.LARGE: 1}", "{Size(3): 1}")
    assert shown(Calls(getattr, Size, "LARGE")) == "Size.LARGE"


def test_what_the_engine_stores_itself_is_shown_too():
    failed = encode_error(ErrorInfo("KeyError", "gone", "a long traceback"))
    items = encode_list([stored(None), encode_plain({"a": [1]}), failed])
    assert preview(items, 100) == "[None, {'a': [1]}, ErrorInfo('KeyError', 'gone')]"


def test_nothing_that_a_value_names_is_called(tmp_path):
    value = stored(Calls(Path.touch, tmp_path / "touched"))
    assert preview(value, 2000).startswith("Path.touch(")
    with pytest.raises(ValueError, match="not JSON data"):
        plain(value)
    assert not list(tmp_path.iterdir())


def test_a_value_that_holds_itself_is_shown_once():
    order = Order([])
    order.lines.append(order)
    loop = ([],)
    loop[0].append(loop)
    assert (shown(order), shown(loop)) == ("Order(lines=[...])", "([...],)")
    with pytest.raises(ValueError, match="not JSON data"):
        plain(stored(loop))


@pytest.mark.parametrize("limit", [0, 1, 5, 11])
def test_a_preview_keeps_to_its_limit(limit):
    assert shown("0123456789", limit) == ("'0123456789'"[: limit - 1] + "…" if limit else "")
    assert shown("0123456789", 12) == "'0123456789'"


@pytest.mark.parametrize(
    "make",
    [
        lambda: doubled(list, 80),
        lambda: doubled(lambda parts: Order(list(parts)), 60),
        lambda: ["x" * 100_000] * 100_000,
    ],
)
def test_a_small_pickle_of_a_huge_value_is_cut_short(make):
    encoded = stored(make())
    assert len(preview(encoded, 500)) == 500
    with pytest.raises(ValueError, match="JSON"):
        plain(encoded)


def test_sizes_and_keys_in_a_pickle_are_never_acted_on():
    assert shown(Calls(set, range(10**15))) == "set(range(0, 1000000000000000, 1))"
    assert shown(Calls(bytearray, 10**15)) == "bytearray(1000000000000000)"
    assert shown(1 << 1_000_000) == "<an integer of 1,000,001 bits>"
    key = pickle.dumps(doubled(tuple, 80), 5)[:-1]
    in_a_set = PICKLE + pickle.MARK + key + pickle.FROZENSET + pickle.STOP
    assert preview(in_a_set, 15) == "frozenset({(((…"
    deep = PICKLE + pickle.NONE + pickle.TUPLE1 * 50_000 + pickle.STOP
    assert preview(deep, 2000).startswith("(" * 101 + "...")
    with pytest.raises(ValueError, match="not JSON data"):
        plain(deep)


def test_a_long_text_shows_its_start_and_a_long_list_its_size():
    assert shown("ab" * 2_000_000, 6) == "'abab…"
    many = stored([None] * 400_000)
    assert preview(many, 100) == f"<a value of {len(many):,} bytes>"


def test_damaged_bytes_still_give_a_preview():
    rng = random.Random(2)
    sound = stored([Both(), {"a": (1, 2.0)}, NOON.replace(tzinfo=WEST), uuid.UUID(int=1), {3}])
    assert preview(sound[:-9], 100) == f"<an unreadable value of {len(sound) - 9} bytes>"
    for _ in range(2000):
        damaged = bytearray(sound)
        for _ in range(rng.randrange(1, 4)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        assert 0 < len(preview(bytes(damaged), 300)) <= 300


def test_json_data_comes_back_as_data():
    row = {"id": 2**70, "ok": True, "tags": ("é", None), "price": 1.5}
    data = plain(encode_list([stored([row, row]), stored(None)]))
    assert json.dumps(data) == json.dumps([[row, row], None])


@pytest.mark.parametrize("value", [b"a", {1}, {1: 2}, [float("nan")], {"a": Point(1, 2)}, NOON])
def test_what_json_would_change_is_not_passed_off_as_data(value):
    with pytest.raises(ValueError, match="not JSON data"):
        plain(stored(value))
