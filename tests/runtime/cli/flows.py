"""Workflows that end up in each of the states that an operator meets."""

from dataclasses import dataclass

from perdure import Retry, Workflow

ONCE = {"retry": Retry(attempts=1), "executor": "threads"}


@dataclass
class Parcel:
    address: str


echo = Workflow("echo")


@echo.step(**ONCE)
def repeat(ctx):
    return ctx.input


orders = Workflow("orders")


@orders.step(**ONCE)
def charge(ctx):
    return {"paid": ctx.input}


@orders.step(after=[charge], **ONCE)
def ship(ctx):
    address = ctx.wait("address")
    if address == "nowhere":
        raise LookupError("no such place")
    return Parcel(address)


writer = Workflow("writer")


@writer.step(**ONCE)
def write(ctx):
    for key, value in ctx.input.items():
        ctx.effects.put(key, value)


failing = Workflow("failing")


@failing.step(**ONCE)
def fail(ctx):
    raise RuntimeError(ctx.input)


ALL = [echo, orders, writer, failing]
