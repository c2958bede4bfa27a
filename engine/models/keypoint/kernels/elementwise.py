"""Elementwise functions of a kernel's floats and vectors."""

import math

import numpy as np

from engine.models.kernels.ir_builder import INT, LANES, VECTOR, Operand, Value

MAX_EXPONENT = 60  # of 2; it keeps results and their products out of the subnormal range, which is very slow
TAYLOR_DEGREE = 6  # of 2^x on -0.5..0.5, whose relative error is then that of float32
ROUNDING_OFFSET = 1.5 * 2**23 + 127  # adding it leaves the rounded number plus the exponent bias in the low bits


def round_to_float32(number: float) -> float:
    """LLVM accepts only constants that are exact in their type."""
    return float(np.float32(number))


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    """Clamp an integer, a float or a vector. NaN becomes `low`, so the result is safe to use as an index."""
    prefix = "s" if value.type == INT else "o"
    value = value.compare(f"{prefix}gt", low).select(value, low)
    return value.compare(f"{prefix}lt", high).select(value, high)


def saturate(value: Value, low: float, high: float) -> Value:
    """Clamp a float or a vector. NaN propagates."""
    value = value.compare("ugt", low).select(value, low)
    return value.compare("ult", high).select(value, high)


def exp(value: Value, sign: int = 1) -> Value:
    """e^(`sign` × `value`), saturated at 2^±`MAX_EXPONENT`."""
    builder = value.builder
    exponent = saturate(value * round_to_float32(sign / math.log(2)), -MAX_EXPONENT, MAX_EXPONENT)
    rounded = exponent + ROUNDING_OFFSET
    fraction = exponent - (rounded - ROUNDING_OFFSET)
    coefficients = [
        builder.cast(round_to_float32(math.log(2) ** degree / math.factorial(degree)), value.type)
        for degree in range(TAYLOR_DEGREE + 1)
    ]
    power = coefficients.pop()
    for coefficient in reversed(coefficients):
        power = builder.fma(power, fraction, coefficient)
    bits_type, shift = (f"<{LANES} x i32>", "splat (i32 23)") if value.type == VECTOR else ("i32", "23")
    return power * builder.emit(bits_type, f"shl {rounded.bitcast(bits_type)}, {shift}").bitcast(value.type)


def sigmoid(value: Value) -> Value:
    """The logistic function."""
    return value.builder.cast(1, value.type) / (exp(value, -1) + 1)


def silu(value: Value) -> Value:
    """`value` times its sigmoid."""
    return value / (exp(value, -1) + 1)


def square(value: Value) -> Value:
    """`value` times itself."""
    return value * value


def hypot(x: Value, y: Value) -> Value:
    """The length of (`x`, `y`), in the type of `x`."""
    return x.builder.call(x.type, "sqrt", square(x) + square(y))
