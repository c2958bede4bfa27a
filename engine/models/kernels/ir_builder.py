"""A small embedded language for CPU kernels: Python code that runs against an `IRBuilder` emits LLVM IR.

`for i in builder.loop(n)` emits a loop, whereas a plain Python loop is unrolled. Arithmetic on a `Value` and indexing
of an `Array` emit instructions.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

LANES = 16
INT = "i64"
FLOAT = "float"
VECTOR = f"<{LANES} x float>"


@dataclass(frozen=True)
class Value:
    """An SSA value or a constant."""

    builder: "IRBuilder"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _emit_binary(self, opcode: str, other: "Operand") -> "Value":
        prefix = "" if self.type == INT else "f"
        return self.builder.emit(self.type, f"{prefix}{opcode} {self}, {self.builder.cast(other, self.type).name}")

    def __add__(self, other: "Operand") -> "Value":
        return self._emit_binary("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._emit_binary("sub", other)

    def __rsub__(self, other: int) -> "Value":
        return self.builder.cast(other, self.type) - self

    def __mul__(self, other: "Operand") -> "Value":
        return self._emit_binary("mul", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        return self._emit_binary("udiv", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._emit_binary("div", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self._emit_binary("urem", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def compare(self, predicate: str, other: "Operand") -> "Value":
        """`predicate` is LLVM's condition code, such as `slt` for integers or `ugt` for floats."""
        other = self.builder.cast(other, self.type)
        opcode = "icmp" if self.type == INT else "fcmp"
        result_type = f"<{LANES} x i1>" if self.type == VECTOR else "i1"
        return self.builder.emit(result_type, f"{opcode} {predicate} {self}, {other.name}")

    def select(self, if_true: "Value", if_false: "Operand") -> "Value":
        """`if_true` where this condition holds, and `if_false` elsewhere."""
        return self.builder.emit(if_true.type, f"select {self}, {if_true}, {self.builder.cast(if_false, if_true.type)}")

    def bitcast(self, type: str) -> "Value":
        """The same bits as another `type`."""
        return self.builder.emit(type, f"bitcast {self} to {type}")

    def shuffle(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """Permute the lanes. Indices past the last lane select from `second`, or zeros if that is None."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.builder.emit(self.type, f"shufflevector {self}, {second or f'{self.type} zeroinitializer'}, {mask}")

    def where_positive(self, condition: "Value") -> "Value":
        """This value where `condition` is positive or NaN, else zero: the gradient of a ReLU."""
        return condition.compare("ugt", 0).select(self, 0)

    def relu(self) -> "Value":
        """ReLU, which propagates NaN."""
        return self.where_positive(self)

    def shift_lanes(self, offset: int) -> "Value":
        """Lane x of the result is lane x + `offset` of this vector, or zero beyond its ends."""
        if not offset:
            return self
        return self.shuffle([lane + offset if 0 <= lane + offset < LANES else LANES for lane in range(LANES)])

    def extract_lane(self, index: int) -> "Value":
        """The float in lane `index`."""
        return self.builder.emit(FLOAT, f"extractelement {self}, i32 {index}")

    def sum_lanes(self) -> "Value":
        """The horizontal sum of this vector."""
        return self.builder.emit(FLOAT, f"call reassoc float @llvm.vector.reduce.fadd(float -0.0, {self})")


type Operand = Value | float


def transpose(rows: list[Value]) -> list[Value]:
    """Transpose a LANES × LANES matrix by log2(LANES) perfect shuffles."""
    half = LANES // 2
    interleaved_lanes = [lane + source for lane in range(half) for source in (0, LANES)]
    for _ in range(LANES.bit_length() - 1):
        rows = [
            upper.shuffle([lane + offset for lane in interleaved_lanes], lower)
            for upper, lower in zip(rows[:half], rows[half:], strict=True)
            for offset in (0, half)
        ]
    return rows


@dataclass(frozen=True)
class Array:
    """Row-major memory. Indices are not checked, so the first dimension of `shape` may be 0 for unknown."""

    pointer: Value
    type: str
    shape: tuple[int, ...]

    def get_address(self, index: Any) -> Value:
        """The pointer to the element or subarray at `index`."""
        indices = index if isinstance(index, tuple) else (index,)
        builder = self.pointer.builder
        row_type = self.type
        for size in reversed(self.shape[1:]):
            row_type = f"[{size} x {row_type}]"
        operands = "".join(f", {builder.cast(component, INT)}" for component in indices)
        return builder.emit("ptr", f"getelementptr {row_type}, {self.pointer}{operands}")

    def get_subarray(self, *index: Operand) -> "Array":
        """A view with the leading dimensions fixed at `index`."""
        return Array(self.get_address(index), self.type, self.shape[len(index) :])

    def __getitem__(self, index: Any) -> Value:
        return self.pointer.builder.emit(self.type, f"load {self.type}, {self.get_address(index)}, align 4")

    def __setitem__(self, index: Any, value: Operand) -> None:
        builder = self.pointer.builder
        builder.instructions.append(f"store {builder.cast(value, self.type)}, {self.get_address(index)}, align 4")

    def clear(self) -> None:
        """Set every element to zero."""
        flat = Array(self.pointer, self.type, (math.prod(self.shape),))
        for index in self.pointer.builder.loop(flat.shape[0]):
            flat[index] = 0


class IRBuilder:
    """One function, which every thread runs on the same array of 64-bit arguments. Argument 0 is the job counter."""

    def __init__(self) -> None:
        self.instructions: list[str] = []
        self._prologue: list[str] = []
        self._arguments = Array(Value(self, "ptr", "%arguments"), INT, (0,))
        self._argument_count = 0

    def to_text(self) -> str:
        """The function as LLVM IR."""
        body = "\n".join([*self._prologue, *self.instructions])
        return f'define void @kernel(ptr %arguments) nounwind "probe-stack"="inline-asm" {{\n{body}\nret void\n}}'

    def emit(self, type: str, instruction: str) -> Value:
        """Append an `instruction` whose result has this `type`."""
        value = Value(self, type, f"%v{len(self.instructions)}")
        self.instructions.append(f"{value.name} = {instruction}")
        return value

    def call(self, type: str, intrinsic: str, *arguments: Value) -> Value:
        """Call the LLVM `intrinsic`, which returns `type`."""
        return self.emit(type, f"call {type} @llvm.{intrinsic}({', '.join(map(str, arguments))})")

    def cast(self, operand: Operand, type: str) -> Value:
        """Make a constant of a Python number, convert an integer to a float, or broadcast a float to a vector."""
        if not isinstance(operand, Value):
            literal = str(int(operand) if type == INT else float(operand))
            return Value(self, type, f"splat (float {literal})" if type == VECTOR else literal)
        if (operand.type, type) == (INT, FLOAT):
            return self.emit(FLOAT, f"sitofp {operand} to float")
        if (operand.type, type) == (FLOAT, VECTOR):
            return self.emit(VECTOR, f"insertelement {VECTOR} poison, {operand}, i32 0").shuffle([0] * LANES)
        return operand

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        """`left * right + addend` with one rounding, in the type of `left`."""
        return self.call(left.type, "fma", left, self.cast(right, left.type), self.cast(addend, left.type))

    def add_int_argument(self) -> Value:
        """Declare the next argument as an integer."""
        self._argument_count += 1
        return self._arguments[self._argument_count]

    def add_tensor_argument(self, type: str, *shape: int) -> Array:
        """Declare the next argument as a contiguous tensor."""
        return Array(self.emit("ptr", f"inttoptr {self.add_int_argument()} to ptr"), type, shape)

    def allocate(self, type: str, *shape: int) -> Array:
        """Stack memory of the calling thread. An array that is indexed only by constants is kept in registers."""
        name = f"%local{len(self._prologue)}"
        self._prologue.append(f"{name} = alloca [{math.prod(shape)} x {type}], align 64")
        return Array(Value(self, "ptr", name), type, shape)

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        """The body runs if `condition` holds."""
        label = f"if{len(self.instructions)}"
        self.instructions += [f"br {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.instructions += [f"br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def if_changed(self, key: Value) -> Iterator[None]:
        """The body runs on a thread's first pass, and whenever the integer `key` differs from the previous pass."""
        previous_key = self.allocate(INT, 1)
        self._prologue.append(f"store i64 -1, {previous_key.pointer}")
        with self.if_then(key.compare("ne", previous_key[0])):
            previous_key[0] = key
            yield

    def loop(self, stop: Operand, step: int = 1, start: Operand = 0) -> Iterator[Value]:
        """A do-while loop over `range(start, stop, step)`: the body runs at least once."""
        counter = self.allocate(INT, 1)
        counter[0] = start
        label = f"loop{len(self.instructions)}"
        self.instructions += [f"br label %{label}", f"{label}:"]
        index = counter[0]
        yield index
        next_index = index + step
        counter[0] = next_index
        is_in_range = next_index.compare("slt", stop)
        self.instructions += [f"br {is_in_range}, label %{label}, label %{label}.end", f"{label}.end:"]

    def parallel_loop(self) -> Iterator[Value]:
        """A loop over job indices with dynamic scheduling. It declares two arguments: job count and chunk size."""
        job_count = self.add_int_argument()
        chunk_size = self.add_int_argument()
        label = f"jobs{len(self.instructions)}"
        self.instructions += [f"br label %{label}", f"{label}:"]
        start = self.emit(INT, f"atomicrmw add {self._arguments.pointer}, {chunk_size} monotonic")
        with self.if_then(start.compare("slt", job_count)):
            yield from self.loop(self.call(INT, "smin", start + chunk_size, job_count), start=start)
            self.instructions += [f"br label %{label}", f"{label}.never:"]
