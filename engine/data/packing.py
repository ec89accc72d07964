"""Fill rows of a fixed length with whole sequences."""

import numpy

_OPEN_ROWS = 32  # more would waste a little less room, and take longer


def pack(lengths: numpy.ndarray, limit: int) -> numpy.ndarray:
    """The row of each sequence: the first of the open rows with room for it. The fullest makes way for a new one."""
    rows = numpy.empty(len(lengths), numpy.int32)
    room: dict[int, int] = {}
    count = 0
    for number, length in enumerate(map(int, lengths)):
        row = next((row for row, free in room.items() if free >= length), count)
        if row == count:
            if len(room) == _OPEN_ROWS:
                del room[min(room, key=room.__getitem__)]
            room[row], count = limit, count + 1
        room[row] -= length
        rows[number] = row
    return rows
