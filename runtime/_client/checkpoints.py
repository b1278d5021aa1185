"""A checkpoint as JSON text. Its values are pickles, so it is trusted like code."""

from itertools import chain
from typing import Literal, cast

import msgspec
from msgspec import Struct

from perdure._base.values import looks_encoded
from perdure.actors.protocol.errors import InvalidCheckpoint
from perdure.actors.protocol.queries import Checkpoint
from perdure.storage.schema.events import Inherited, KeptUndo


class Document(Struct, omit_defaults=True):
    """The JSON form of a checkpoint. Bytes are base64, and a step with no result was skipped."""

    version: Literal[1]
    workflow: str
    input: bytes
    steps: dict[str, bytes | None]
    items: dict[str, list[bytes]] = {}  # of the maps that have an undo
    undos: dict[str, bytes] = {}  # those of a step's activities, in their stored form


def write(checkpoint: Checkpoint) -> str:
    steps = {name: cast(bytes | None, step.result) for name, step in checkpoint.steps.items()}
    items = {
        name: cast(list[bytes], step.arguments)
        for name, step in checkpoint.steps.items()
        if step.arguments
    }
    undos = {
        name: msgspec.msgpack.encode(step.undos)
        for name, step in checkpoint.steps.items()
        if step.undos
    }
    document = Document(1, checkpoint.workflow, checkpoint.input, steps, items, undos)
    return msgspec.json.encode(document).decode()


def read(text: str, workflow: str) -> Checkpoint:
    """Parse a checkpoint, and raise `InvalidCheckpoint` unless it is one of `workflow`."""
    try:
        document = msgspec.json.decode(text.removeprefix("\N{BYTE ORDER MARK}"), type=Document)
        undos = {
            name: msgspec.msgpack.decode(packed, type=list[KeptUndo])
            for name, packed in document.undos.items()
        }
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidCheckpoint(f"this is not the text of run.checkpoint(): {error}") from None
    if document.workflow != workflow:
        raise InvalidCheckpoint(
            f"the checkpoint is of workflow {document.workflow!r}, not of {workflow!r}"
        )
    of_undos = ((kept.undo.arguments, kept.result) for kept in chain(*undos.values()))
    values = chain([document.input], document.steps.values(), *document.items.values(), *of_undos)
    if not all(isinstance(v, bytes) and looks_encoded(v) for v in values if v is not None):
        raise InvalidCheckpoint("a value in the checkpoint was edited or cut; use it unchanged")
    steps = {
        name: Inherited(
            result,
            result is None,
            arguments=[*document.items.get(name, ())],
            undos=undos.get(name, []),
        )
        for name, result in document.steps.items()
    }
    return Checkpoint(workflow, document.input, steps)
