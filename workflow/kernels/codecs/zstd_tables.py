"""The entropy codes for a zstd block's sequences. Those of lengths are RFC 8878's predefined."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

STATE_BITS = 6
_STATES = 1 << STATE_BITS
_LONGEST = 1 << 17
NO_STATE = _STATES  # before the first sequence that is written
ROW = _STATES + 1


def _length_codes(first: int, extra_bits: list[int]) -> NDArray[np.uint32]:
    """For each length: extra value << 16 | number of extra bits << 8 | symbol."""
    codes = [np.zeros(first, np.int64)]
    for symbol, bits in enumerate(extra_bits):
        codes.append(np.arange(1 << bits) << 16 | bits << 8 | symbol)
    return np.concatenate(codes)[:_LONGEST].astype(np.uint32)


def _transitions(frequencies: list[int]) -> NDArray[np.uint32]:
    """Invert the decoder's state table, because sequences are written last to first.

    Entry symbol * ROW + next state is bits' value << 16 | number of bits << 8 | the state that
    holds the symbol and leads there. A frequency of -1 means less than one in 64.
    """
    rare = [symbol for symbol, frequency in enumerate(frequencies) if frequency < 0]
    common = [symbol for symbol, frequency in enumerate(frequencies) for _ in range(frequency)]
    stride = (_STATES >> 1) + (_STATES >> 3) + 3
    spread = [step * stride % _STATES for step in range(_STATES)]
    symbol_of = dict(zip([state for state in spread if state < len(common)], common, strict=True))
    symbol_of.update({_STATES - 1 - place: symbol for place, symbol in enumerate(rare)})

    table = np.zeros((len(frequencies), ROW), np.uint32)
    counters = [abs(frequency) for frequency in frequencies]
    for state, symbol in sorted(symbol_of.items()):
        bits = STATE_BITS + 1 - counters[symbol].bit_length()
        base = (counters[symbol] << bits) - _STATES
        table[symbol, base : base + (1 << bits)] = np.arange(1 << bits) << 16 | bits << 8 | state
        counters[symbol] += 1
    table[:, NO_STATE] = table[:, 0] & 0xFF
    return table.ravel()


_PAIRED_EXTRA_BITS = [1, 1, 1, 1, 2, 2, 3, 3, 4]
_PARTS = [
    _length_codes(0, [0] * 16 + _PAIRED_EXTRA_BITS + list(range(6, 17))),
    _length_codes(3, [0] * 32 + _PAIRED_EXTRA_BITS + [4, 5] + list(range(7, 17))),
    _transitions([4, 3] + [2] * 11 + [1] * 3 + [2] * 9 + [3, 2] + [1] * 5 + [-1] * 4),
    _transitions([1, 4, 3] + [2] * 6 + [1] * 37 + [-1] * 7),
    _transitions([48, 16]),
]
# One array takes one register. The names say where each part starts.
TABLE = np.concatenate(_PARTS)
LITERAL_CODES, MATCH_CODES, LITERAL_STATES, MATCH_STATES, OFFSET_STATES = accumulate(
    map(len, _PARTS[:-1]), initial=0
)
# The frequencies of offset codes 0 and 1, as a block states them (RFC 8878, section 4.1.1).
OFFSET_DESCRIPTION = STATE_BITS - 5 | 49 << 4 | 31 << 10
