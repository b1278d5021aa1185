"""An agent that calls tools, keeps to a rate limit, streams its words and lets a human cut in.

    python examples/agent_loop.py

Give `build_agent` a function that calls your model. Kill it at any point and run it again: a reply
that was complete is not paid for twice, and the conversation goes on where it was.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypedDict

from perdure import ActorSystem, Context, Continue, Fail, Queue, WaitTimeout, Workflow

MOST_ROUNDS = 20


class ToolCall(TypedDict):
    tool: str
    argument: str


Message = tuple[str, str]  # who spoke, and what they said
Model = Callable[[list[Message]], Iterable[str | ToolCall]]  # words, then at most one call
Tool = Callable[[str, str], str]  # takes its argument and an idempotency key


def build_agent(
    model: Model, tools: Mapping[str, Tool], ask_first: Collection[str] = (), per_minute: int = 60
) -> Workflow[str, str]:
    """`run.send("human", text)` stops the next tool call; `run.send("human")` lets it go ahead."""
    agent = Workflow[str, str]("agent")

    @agent.step(queue=Queue("model", rate=per_minute, per=60), timeout=300)
    def turn(ctx: Context[str]) -> str | Continue | Fail:
        if ctx.round == MOST_ROUNDS:
            return Fail(f"no answer in {MOST_ROUNDS} rounds")
        messages: list[Message] = ctx.state or [("human", ctx.input)]
        text, call = ctx.once("reply", stream_reply, ctx, model, messages)
        if call is None:
            return text
        # Shown only once the reply is on disk, so the call that a human approves is the one made.
        ctx.once("show call", ctx.emit, call)
        messages = [*messages, ("model", f"{text} {call}")]
        if objection := hear_human(ctx, insist=call["tool"] in ask_first):
            return Continue([*messages, ("human", objection)])
        if (tool := tools.get(call["tool"])) is None:
            return Continue([*messages, ("tool", f"there is no tool {call['tool']!r}")])
        return Continue([*messages, ("tool", tool(call["argument"], ctx.idempotency_key))])

    return agent


def stream_reply(
    ctx: Context[str], model: Model, messages: list[Message]
) -> tuple[str, ToolCall | None]:
    text = ""
    for piece in model(messages):
        if not isinstance(piece, str):
            return text, piece
        ctx.emit(piece)
        text += piece
    return text, None


def hear_human(ctx: Context[str], insist: bool) -> str | None:
    """A wait holds no worker, so the human may take days."""
    try:
        said: str | None = ctx.wait("human", timeout=None if insist else 0)
    except WaitTimeout:
        return None
    return said


def scripted_model(messages: list[Message]) -> Iterator[str | ToolCall]:
    """Stands in for a real model."""
    speaker, said = messages[-1]
    if len(messages) == 1:
        yield from ("Let me ", "look.")
        yield ToolCall(tool="free_tables", argument="tonight")
    elif said.startswith("booked"):
        yield from ("Your table is ", said, ".")
    else:
        hour = said[-5:] if speaker == "human" else said[:5]
        yield from ("I will take ", hour, ".")
        yield ToolCall(tool="book", argument=hour)


TOOLS: dict[str, Tool] = {
    "free_tables": lambda day, key: "19:00, 20:30",
    "book": lambda hour, key: f"booked for {hour}",
}


def main() -> None:
    agent = build_agent(scripted_model, TOOLS, ask_first={"book"})
    with ActorSystem("example-state/agent", [agent]) as system:
        run = system.start(agent, "Book me a table for tonight", id="dinner")
        for output in run.stream():
            if isinstance(piece := output.value, str):
                print(piece, end="", flush=True)
                continue
            print(f" [{piece['tool']}: {piece['argument']}]")
            if piece["tool"] == "book":  # play the human; the id makes a repeat harmless
                answer = "Too early, make it 20:30" if piece["argument"] < "20:00" else None
                print("  human:", answer or "go ahead")
                run.send("human", answer, id=f"round-{output.round}")
        print("\nresult:", run.result())


if __name__ == "__main__":
    main()
