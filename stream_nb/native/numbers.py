"""Subroutines that parse, format and bucket numbers."""

import numpy as np

from stream_nb.native.arrays import Array
from stream_nb.native.jit import inline, subroutine, to_signed

_ZERO, _NINE, _MINUS, _PLUS, _DECIMAL_POINT, _EXPONENT_MARKER = b"09-+.e"
_MAX_EXPONENT = 308
_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(_MAX_EXPONENT + 1)])
#: Digits are no longer accumulated from this value on, so that an int64 cannot overflow.
_SATURATION_THRESHOLD = 10**17


@inline
def is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _NINE


@inline
def parse_integer(text: Array, offset: int) -> tuple[int, int]:
    """Return the integer that starts at `offset`, and its end offset.

    Significant digits after the 18th are skipped.
    """
    is_negative = text[offset] == _MINUS
    offset += is_negative or text[offset] == _PLUS
    magnitude = 0
    while is_digit(text[offset]):
        if magnitude < _SATURATION_THRESHOLD:
            magnitude = magnitude * 10 + (text[offset] - _ZERO)
        offset += 1
    return -magnitude if is_negative else magnitude, offset


@subroutine
def write_integer(number: int, output: Array, offset: int) -> int:
    """Write `number` in decimal at `offset`, and return the end offset."""
    if number < 0:
        output[offset] = _MINUS
        offset += 1
        number = -number
    # Unsigned, because Python's floor division of signed integers takes several times as long.
    magnitude = np.uint64(number)
    radix = np.uint64(10)
    end = offset + 1
    power = radix
    while power <= magnitude:
        end += 1
        power = power * radix
    for index in range(end - 1, offset - 1, -1):
        output[np.uint64(index)] = np.uint64(_ZERO) + magnitude % radix
        magnitude = magnitude // radix
    return end


@inline
def parse_float(text: Array, start: int, end: int) -> float:
    """Return the lowercase decimal number in `text[start:end]`, or NaN if it is not a number.

    The result is exact for up to 15 significant digits.
    """
    offset = start + (text[start] == _MINUS or text[start] == _PLUS)
    significand = 0
    digit_count = 0
    exponent = 0
    is_in_fraction = False
    while offset < end:
        if is_digit(text[offset]):
            is_significant = significand < _SATURATION_THRESHOLD
            digit = text[offset] - _ZERO
            significand = significand * 10 + digit if is_significant else significand
            exponent += (not is_significant) - is_in_fraction
            digit_count += 1
        elif text[offset] == _DECIMAL_POINT and not is_in_fraction:
            is_in_fraction = True
        else:
            break
        offset += 1
    if offset + 1 < end and text[offset] == _EXPONENT_MARKER and is_digit(text[end - 1]):
        explicit_exponent, offset = parse_integer(text, offset + 1)
        exponent += explicit_exponent
    if offset != end or digit_count == 0:
        return np.nan
    if significand == 0:
        return 0.0
    number: float = np.inf
    if exponent < 0:
        # Two divisions, because the power of ten for a subnormal number overflows a float.
        number = significand / _POWERS_OF_TEN[min(-exponent, _MAX_EXPONENT)]
        number /= _POWERS_OF_TEN[min(max(-exponent - _MAX_EXPONENT, 0), _MAX_EXPONENT)]
    elif exponent <= _MAX_EXPONENT:
        number = significand * _POWERS_OF_TEN[exponent]
    return -number if text[start] == _MINUS and number else number


@inline
def trim_trailing_zeros(text: Array, start: int, end: int) -> int:
    """Return the end of the number in `text[start:end]` without its fraction's trailing zeros.

    1.50 becomes 1.5, and 404.0 becomes 404.
    """
    fraction_start = end
    while fraction_start > start and is_digit(text[fraction_start - 1]):
        fraction_start -= 1
    if fraction_start > start and text[fraction_start - 1] == _DECIMAL_POINT:
        while text[end - 1] == _ZERO:
            end -= 1
        end -= end == fraction_start
    return end


@inline
def get_bucket(bits: np.uint64, mantissa_bits: int) -> tuple[int, int]:
    """Round the float64 with `bits` toward zero, keeping `mantissa_bits` bits of its mantissa.

    Return `(multiple, exponent)`, which stands for `multiple * 2**exponent`. Zero and subnormal
    numbers return `(0, 0)`.
    """
    high_bits = to_signed(bits >> np.uint64(52 - mantissa_bits))
    biased_exponent = (high_bits >> mantissa_bits) & 0x7FF
    if biased_exponent == 0:
        return 0, 0
    multiple = (1 << mantissa_bits) | (high_bits & ((1 << mantissa_bits) - 1))
    sign_bit = high_bits >> (mantissa_bits + 11)
    return -multiple if sign_bit else multiple, biased_exponent - 1023 - mantissa_bits
