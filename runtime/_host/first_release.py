"""Which calls an owner that runs the first release understands.

Such an owner skips the fields that a call has gained since, and would answer as if they had not
been given. A new `VERSION` would prevent that too, but then a host of the first release could not
make a later `connect` give way.
"""

from msgspec.structs import astuple

from perdure.actors.protocol.calls import Call

# Each call of that release, with how many fields it had.
_CALLS = """
    Start 10, Retry 3, Delete 1, Pause 1, Resume 1, Cancel 4, Send 5, FindRun 3, ListRuns 4,
    ReadRecord 1, AwaitRun 3, ReadValue 2, ReadInfo 2, ReadFailures 1, ReadCheckpoint 1,
    AwaitStep 3, ReadLastInput 2, ReadHistory 1, ReadStream 3, KvGet 2, KvScan 3, Flush 0,
    ReadStats 0, IssueToken 1, AcceptToken 2, RevokeToken 2, ReadHolders 1, ListGates 0,
    TakeGate 3, ReleaseGate 3, NextJobId 0, EnqueuePurge 2, StopPurges 0, FindPurge 1,
    ListPurges 1, ReadPurge 1, AwaitPurge 2, CopyStore 1, PutSchedule 1, Unschedule 1,
    ListSchedules 0, CrashActor 1
"""
_FIELDS = {name: int(count) for name, count in map(str.split, _CALLS.split(","))}


def understands(call: Call[object]) -> bool:
    """Whether it has the call, and every later field is at its default."""
    kind, fields = type(call), _FIELDS.get(type(call).__name__)
    return fields is not None and call == kind(*astuple(call)[:fields])
