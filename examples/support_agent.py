"""An agent loop as a workflow function, which asks a human before it pays a refund.

    python examples/support_agent.py            # goes on until it needs an approval
    python examples/support_agent.py approve    # or: python examples/support_agent.py "Too much"

Put a call of your model in `ask_model`. Kill it at any point and run it again: a reply that was
recorded is never asked for again, and the call that the human approved is the one that is made.
"""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TypedDict

from perdure import ActorSystem, Queue, Retry, WaitTimeout, activity, current, workflow

MOST_TURNS = 20
APPROVE = "approve"

Message = tuple[str, str]  # who spoke, and what they said


class Reply(TypedDict):
    text: str
    tool: str | None
    argument: str


@activity(retry=Retry(attempts=5), timeout=120, queue=Queue("model", rate=60, per=60))
def ask_model(messages: list[Message]) -> Reply:
    """A script stands in for a real model."""
    speaker, said = messages[-1]
    if speaker == "customer":
        return Reply(text="Let me look.", tool="find_order", argument="order-7")
    if speaker == "find_order":
        return Reply(text="That is under warranty.", tool="refund", argument="order-7")
    if speaker == "refund":
        return Reply(text=f"Done: {said}.", tool=None, argument="")
    return Reply(text=f"I cannot refund it: {said}.", tool=None, argument="")


@activity
def find_order(order_id: str) -> str:
    return f"{order_id}: a lamp, 4200 cents, delivered last week"


@activity
def refund(order_id: str) -> str:
    # Call your bank here. An attempt that is cut short is made again, so give the bank
    # current().idempotency_key.
    return f"{order_id} is refunded"


TOOLS: dict[str, Callable[[str], str]] = {"find_order": find_order, "refund": refund}
NEEDS_APPROVAL = {"refund"}


@workflow
def support(question: str) -> str:
    messages = [("customer", question)]
    for _ in range(MOST_TURNS):
        reply = ask_model(messages)
        if (tool := reply["tool"]) is None:
            return reply["text"]
        messages.append(("model", f"{reply['text']} {tool}({reply['argument']})"))
        messages.append(use_tool(tool, reply["argument"]))
    raise RuntimeError(f"no answer in {MOST_TURNS} turns")


def use_tool(tool: str, argument: str) -> Message:
    """Part of the workflow function, so it may wait."""
    if tool not in TOOLS:
        return "system", f"there is no tool {tool!r}"
    if tool in NEEDS_APPROVAL:
        current().emit(f"may I call {tool}({argument})?")
        try:
            decision = current().wait("decision", timeout=timedelta(days=3))  # holds no worker
        except WaitTimeout:
            decision = "nobody approved it in time"
        if decision != APPROVE:
            return "human", decision
    return tool, TOOLS[tool](argument)


def main() -> None:
    with ActorSystem("example-state/support", [support]) as system:
        run = system.start(support.bind("My lamp is broken"), id="ticket-1")
        if run.wait().status == "waiting":
            request = next(run.stream())
            print("agent:", request.value, flush=True)
            if len(sys.argv) == 1:
                return print(f"run this again with {APPROVE!r}, or with a reason to refuse")
            run.send("decision", sys.argv[1], id=f"answer-{request.cursor}")  # safe to repeat
        print("agent:", run.result())


if __name__ == "__main__":
    main()
