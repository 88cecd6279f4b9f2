"""Reads a pickle as data. Nothing that it names is imported or called.

`pickle.Unpickler` with an allow-list would still let a damaged file allocate any amount of memory, or hash
a tuple that nests for ever. So the opcodes, which `pickletools` parses, are followed here.
"""

import pickletools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Global(NamedTuple):
    """A class or function that the pickle names."""

    name: str


class Inert:
    """Stands in for whatever a call that is not allowed would have made."""


Calls = Mapping[str, Callable[..., Any]]

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY: Calls = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple, "EMPTY_SET": Inert}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "BYTE", "UNICODE")  # parts of their opcodes' names


def unpickle(stream: Any, calls: Calls, persistent: Callable[[Any], Any] = lambda key: Inert()) -> Any:
    """The next pickle in the stream. Raises ValueError with the reason.

    `calls` has our own functions for the few names that matter, and `persistent` makes an object of an id.
    """
    machine = _Machine(calls, persistent)
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (IndexError, KeyError, TypeError, OverflowError, DeprecationWarning):
        raise ValueError("its pickle is malformed") from None


class _Machine:
    def __init__(self, calls: Calls, persistent: Callable[[Any], Any]) -> None:
        self.calls, self.persistent = calls, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int | None = None) -> list[Any]:
        """The top items; without a count, those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self.take(_TUPLES.get(name))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self.take(1 if name == "APPEND" else None)
                if isinstance(stack[-1], list):
                    stack[-1] += items
            case "SETITEM" | "SETITEMS":
                items = self.take(2 if name == "SETITEM" else None)
                if isinstance(stack[-1], dict):  # only names are looked up, so no other key is hashed
                    pairs = zip(items[::2], items[1::2], strict=True)
                    stack[-1].update((key, value) for key, value in pairs if isinstance(key, str))
            case "GLOBAL":
                stack.append(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Global(".".join(self.take(2))))
            case "REDUCE":
                function, arguments = self.take(2)
                call = self.calls.get(function.name) if isinstance(function, Global) else None
                stack.append(call(*arguments) if call else Inert())
            case "NEWOBJ" | "NEWOBJ_EX" | "FROZENSET":
                self.take({"NEWOBJ": 2, "NEWOBJ_EX": 3}.get(name))
                stack.append(Inert())
            case "BINPERSID":
                stack.append(self.persistent(stack.pop()))
            case "BUILD" | "POP" | "POP_MARK":  # an object's state is dropped
                self.take(None if name == "POP_MARK" else 1)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name in _EMPTY:
                stack.append(_EMPTY[name]())
            case _ if any(part in name for part in _LITERALS):
                stack.append(argument)
            case _:
                raise ValueError(f"its pickle has the opcode {name}, which torch.save does not write")
