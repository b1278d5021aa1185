"""Classes as two deploys have them, and samples of their values.

The environment's DEPLOY, "old" or "new", says which. A sample is an expression: what the old deploy
stores must load as what the new deploy makes of the same expression, or of a second one.
"""

import os
import threading
from dataclasses import dataclass, field
from typing import Annotated, Generic, NamedTuple, TypeVar

import attrs
import msgspec
import pydantic
from pydantic import BaseModel, Field, PrivateAttr

NEW = os.environ.get("DEPLOY") == "new"
T = TypeVar("T")


def order(name, decorate=lambda cls: cls, bases=(), default="none", *, change="add"):
    """A class of `id` and `city`, which gains or loses `coupon` between them, or swaps them."""
    before, after = {
        "add": (["id", "city"], ["id", "coupon", "city"]),
        "remove": (["id", "coupon", "city"], ["id", "city"]),
        "swap": (["id", "coupon", "city"], ["id", "city", "coupon"]),
    }[change]
    names = after if NEW else before
    defaults = {"city": "", "coupon": default}
    namespace = {"__module__": __name__, "__annotations__": dict.fromkeys(names, str)}
    namespace |= {name: defaults[name] for name in names[1:]}
    metaclass = type(bases[0]) if bases else type
    globals()[name] = decorate(metaclass(name, bases, namespace))


def named_tuple(cls):
    names = list(cls.__annotations__)
    made = NamedTuple(cls.__name__, [(name, str) for name in names])
    made._field_defaults = {name: getattr(cls, name) for name in names[1:]}
    made.__new__.__defaults__ = tuple(made._field_defaults.values())
    return made


class FrozenStruct(msgspec.Struct, frozen=True):
    pass


class FrozenModel(BaseModel, frozen=True):
    pass


KINDS = {
    "Plain": {"decorate": dataclass(unsafe_hash=True)},
    "Slots": {"decorate": dataclass(slots=True, unsafe_hash=True)},
    "Frozen": {"decorate": dataclass(frozen=True)},
    "FrozenSlots": {"decorate": dataclass(frozen=True, slots=True)},
    "Keywords": {"decorate": dataclass(frozen=True, slots=True, kw_only=True)},
    "GainsSlots": {"decorate": dataclass(frozen=True, slots=NEW)},
    "LosesSlots": {"decorate": dataclass(frozen=True, slots=not NEW)},
    "Freezes": {"decorate": dataclass(frozen=NEW, slots=True, unsafe_hash=not NEW)},
    "Attrs": {"decorate": attrs.frozen(cache_hash=True)},
    "AttrsDict": {"decorate": attrs.frozen(slots=False, cache_hash=NEW)},
    "AttrsGainsSlots": {"decorate": attrs.frozen(slots=NEW)},
    "AttrsLosesSlots": {"decorate": attrs.frozen(slots=not NEW)},
    "Model": {"bases": (FrozenModel,)},
    "Validated": {"decorate": pydantic.dataclasses.dataclass(frozen=True)},
    "ValidatedSlots": {"decorate": pydantic.dataclasses.dataclass(frozen=True, slots=True)},
    "Struct": {"bases": (FrozenStruct,)},
    "Tuple": {"decorate": named_tuple},
    "TupleToDataclass": {"decorate": dataclass(frozen=True) if NEW else named_tuple},
    "DataclassToModel": {"bases": (FrozenModel,)} if NEW else {"decorate": dataclass(frozen=True)},
    "ModelToAttrs": {"decorate": attrs.frozen} if NEW else {"bases": (FrozenModel,)},
}
SAMPLES = {}
for kind, options in KINDS.items():
    for change in ("add", "remove", "swap"):
        order(name := f"{kind}_{change}", **options, change=change)
        coupon = ", coupon='ten'" if change == "swap" else ""
        one = f"{name}(id='1', city='Paris'{coupon})"
        SAMPLES[name] = f"[{one}, {{{one}: {{{one}}}}}, frozenset([({one},)])]"


@dataclass(slots=True)
class Base:
    id: int
    if NEW:
        tags: list = field(default_factory=list, kw_only=True)


@dataclass
class Derived(Base):
    city: str
    if NEW:
        seen: set = field(default_factory=set, init=False)


@dataclass(slots=NEW)
class ReadsItsDefault:
    tries: int = field(default=3, init=False)


@dataclass(frozen=True)
class WasEmpty:
    if NEW:
        tags: tuple = field(default_factory=tuple)


@attrs.define
class Priced:
    net: int
    if NEW:
        gross: int = attrs.Factory(lambda self: self.net * 2, takes_self=True)
        _count: int = attrs.field(default="3", converter=int)
        share: int = attrs.field(
            default=5, converter=attrs.Converter(lambda n, self: n + self.net, takes_self=True)
        )


class Account(BaseModel, extra="allow"):
    name: str
    if NEW:
        slug: str = Field(default_factory=lambda data: data["name"].lower())
        roles: list[str] = ["reader"]
        plan: str = "free"
        _visits: list = PrivateAttr(default_factory=list)
        _session: str
    age: int = 0


class Page(BaseModel, Generic[T]):
    items: list[T]
    if NEW:
        cursor: str = "start"


class Names(pydantic.RootModel[list[Account]]):
    pass


@pydantic.dataclasses.dataclass
class Checked:
    id: int
    if NEW:
        size: Annotated[int, Field(default_factory=lambda: 7)]
        limit: int = Field(default=5, gt=0)
        double: int = Field(default_factory=lambda data: data["id"] * 2)


class Options(msgspec.Struct, kw_only=True):
    id: int
    if NEW:
        tags: list = []
    else:
        gone: int = 0


@dataclass
class Reduced:
    text: str
    if NEW:
        length: int

    def __reduce__(self):
        return rebuild, (self.text,)


def rebuild(text):
    return Reduced(text, len(text)) if NEW else Reduced(text)


@dataclass
class Locked:
    name: str
    lock: object = field(default_factory=threading.Lock, compare=False, repr=False)
    if NEW:
        length: int = field(kw_only=True)
        tags: list = field(default_factory=list)

    def __getstate__(self):
        return self.name

    def __setstate__(self, name):
        self.name, self.length = name, len(name)


@dataclass(eq=False, slots=True)
class Node:
    peers: set = field(default_factory=set)
    cache: dict = field(init=False)
    if NEW:
        tags: list = field(default_factory=list)


def ring():
    one, other = Node(), Node()
    one.peers.add(other)
    other.peers.add(one)
    return one


def noted(value):
    value.note = "extra"
    return value


def without_city(value):
    del value.city
    return value


SAMPLES |= {
    "inherited": "noted(Derived(1, 'Paris'))",
    "reads its default": "ReadsItsDefault()",
    "was empty": "{WasEmpty(): [WasEmpty()]}",
    "attrs factories": "Priced(10)",
    "model": "Account(name='Ada', age=36, plan='gold', colour='red')",
    "generic": "Page[Account](items=[Account(name='Ada')])",
    "root": "Names([Account(name='Ada')])",
    "pydantic dataclass": "Checked(4)",
    "keyword struct": "Options(id=1)",
    "own reduce": "rebuild('abc')",
    "own state": "Locked('abc', length=3)" if NEW else "Locked('abc')",
    "class itself": "[Derived, Priced, Page[Account]]",
}


def samples():
    return {name: eval(expression) for name, expression in SAMPLES.items()}


def stored():
    return samples(), ring(), without_city(Derived(1, "Paris"))


def faults(loaded):
    """What is wrong with `stored()` as it was loaded."""
    values, node, unset = loaded
    wrong = [name for name, sample in samples().items() if not is_equal(values[name], sample)]
    [peer] = node.peers
    account = values["model"]
    checks = {
        "cycle": peer.peers == {node} and node.tags == [] and node.tags is not peer.tags,
        "unset": not (hasattr(node, "cache") or hasattr(unset, "city")) and unset.tags == [],
        "extra attribute": values["inherited"].note == "extra",
        "left out by its own state": not hasattr(values["own state"], "lock"),
        "dump": account.model_dump_json() == samples()["model"].model_dump_json(),
        "fields set": account.model_fields_set == {"name", "age", "plan", "colour"},
        "private": account._visits == [],
        "copied default": account.roles is not Account.model_fields["roles"].default,
    }
    return wrong + [name for name, holds in checks.items() if not holds]


def is_equal(loaded, sample):
    try:
        return loaded == sample
    except AttributeError:
        return False


@dataclass
class NeedsZone:
    id: int
    if NEW:
        zone: str


@attrs.define
class NeedsRate:
    if NEW:
        rate: int


class NeedsOwner(BaseModel):
    if NEW:
        owner: str


class NeedsSize(NamedTuple):
    id: int
    if NEW:
        size: int


class NeedsUnit(msgspec.Struct):
    if NEW:
        unit: str


@dataclass
class NeedsRatio:
    if NEW:
        ratio: float = field(default_factory=lambda: 1 / 0)


def unfillable():
    """By the field that each will lack."""
    return {
        "zone": NeedsZone(1),
        "rate": NeedsRate(),
        "owner": NeedsOwner(),
        "size": NeedsSize(1),
        "unit": NeedsUnit(),
        "ratio": NeedsRatio(),
    }
