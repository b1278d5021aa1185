"""An agent whose model follows a script, and which tells of every request and call."""

import asyncio
import json
import os
import signal
from dataclasses import dataclass

from pydantic_ai import Agent, CustomEvent, ModelRetry, RunContext
from pydantic_ai.messages import ModelResponse, RetryPromptPart, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from perdure import Retry, current, workflow
from perdure.pydantic_ai import PerdureDurability
from tests.support import Signals


def signals():
    return Signals(os.environ["DESK_SIGNALS"])


def script(*turns):
    """A prompt. Each turn is the calls of one response, as "tool argument"."""
    return json.dumps([[turn] if isinstance(turn, str) else turn for turn in turns])


def respond(messages, info):
    """Makes the calls of the prompt's next turn, and then answers with all that they gave."""
    parts = [part for message in messages for part in message.parts]
    turns = json.loads(next(part.content for part in parts if part.part_kind == "user-prompt"))
    turn = sum(isinstance(message, ModelResponse) for message in messages)
    signals().set("requests", turn)
    if turn < len(turns):
        calls = [call.split() for call in turns[turn]]
        return ModelResponse([ToolCallPart(name, {"word": word}) for name, word in calls])
    told = [p for p in parts if p.part_kind == "tool-return" or isinstance(p, RetryPromptPart)]
    return ModelResponse([TextPart(" ".join(str(part.content) for part in told))])


async def stream(messages, info):
    for index, part in enumerate(respond(messages, info).parts):
        if isinstance(part, TextPart):
            for word in part.content.split():
                yield f"{word} "
        else:
            yield {index: DeltaToolCall(part.tool_name, json.dumps(part.args))}


@dataclass(kw_only=True)
class Note(CustomEvent):
    word: str


def shout(word: str) -> str:
    signals().set("calls", word)
    return word.upper()


def hold(word: str) -> str:
    """It returns once the test, or another tool, has set the signal `word`."""
    signals().set("held", f"{word} {current().idempotency_key}")
    signals().wait(word)
    return word


async def release(word: str) -> str:
    await asyncio.to_thread(signals().wait, "held")
    signals().set(word)
    return "released"


async def note(ctx: RunContext, word: str) -> str:
    await ctx.emit(Note(word=word))
    await asyncio.to_thread(signals().wait, "noted")
    return word


def refuse(word: str) -> str:
    signals().set("calls", word)
    raise ModelRetry(f"not-{word}")


def flaky(word: str) -> str:
    signals().set("calls", current().idempotency_key)
    if current().attempt <= int(word):
        raise ConnectionError("down")
    return "up"


def die(word: str) -> str:
    signals().set("deaths")
    if signals().count("deaths") == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return word


def hang(word: str) -> str:
    signals().set("hung", os.getpid())
    signals().wait(word, timeout=100)
    return word


async def ask(word: str) -> str:
    return await current().aio.wait(word)


def ask_plainly(word: str) -> str:
    return current().wait(word)


async def delegate(word: str) -> str:
    return await current().aio.call(converse.bind(script(f"shout {word}")))


def build(name="desk", capabilities=(), **options):
    agent = Agent(
        FunctionModel(respond, stream_function=stream),
        name=name,
        capabilities=[*capabilities, PerdureDurability(**options)],
    )
    for tool in (shout, hold, release, refuse, die):
        agent.tool_plain(tool)
    agent.tool(note)
    agent.tool_plain(flaky, metadata={"perdure": {"retry": Retry(attempts=2, delay=0)}})
    agent.tool_plain(hang, metadata={"perdure": {"retry": Retry(attempts=1), "timeout": 1}})
    for tool in (ask, ask_plainly, delegate):
        agent.tool_plain(tool, metadata={"perdure": False})

    @agent.instructions
    def manners() -> str:  # a plain function, which runs as workflow code before each request
        return "Be brief."

    return agent


agent, streaming = build(), build(emit_events=True)


@workflow
async def converse(prompt):
    return (await agent.run(prompt)).output


@workflow
async def converse_aloud(prompt):
    return (await streaming.run(prompt)).output.strip()


@workflow
def converse_plainly(prompt):
    return agent.run_sync(prompt).output
