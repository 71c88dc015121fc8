"""Device functions that read the frame table and a convolution's history."""

import triton
import triton.language as tl

from drama3_kernels.codec import frames
from drama3_kernels.launch import wait

INDEX = tl.constexpr(frames.INDEX)
LENGTH = tl.constexpr(frames.LENGTH)
START = tl.constexpr(frames.START)
SLOT = tl.constexpr(frames.SLOT)
SOURCE = tl.constexpr(frames.SOURCE)
TARGET = tl.constexpr(frames.TARGET)
CODES = tl.constexpr(frames.CODES)


@triton.jit
def locate(x, history, fields, times, offsets, steps, reach, CHANNELS: tl.constexpr):
    """For a signal's `times`, at `offsets` in the frames whose table entries are `fields`: each
    one's step in its packet, its address, and the address it would have if the history went on.

    The input `back` steps earlier lies before the first address if `back <= step`, and before the
    second if not.
    """
    step = tl.load(fields + INDEX) * steps + offsets
    beyond = (tl.load(fields + SOURCE) + 1) * reach + step
    return step, x + times * CHANNELS, history + beyond * CHANNELS


@triton.jit
def save_history(
    x, history, table, frame, steps, reach, CHANNELS: tl.constexpr, FIELDS: tl.constexpr
):
    """If `frame` ends a packet, stores the stream's last `reach` steps in its other bank."""
    BLOCK: tl.constexpr = 4096
    fields = table + frame * FIELDS
    length = tl.load(fields + LENGTH)
    size = reach * CHANNELS
    old = history + tl.load(fields + SOURCE) * size + length * steps * CHANNELS
    new = history + tl.load(fields + TARGET) * size
    if tl.load(fields + INDEX) == length - 1:
        kept = (reach - length * steps) * CHANNELS  # a short packet keeps some of the old steps
        tail = x + ((frame + 1) * steps - reach) * CHANNELS
        wait()
        for first in range(0, size, BLOCK):
            at = first + tl.arange(0, BLOCK)
            values = tl.load(tl.where(at < kept, old + at, tail + at), mask=at < size)
            tl.store(new + at, values, mask=at < size)
