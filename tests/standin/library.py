"""The stand-in's library, as Python sees it. Import this only in a process that runs on the stand-in."""

import ctypes
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint64, c_void_p

_library = ctypes.PyDLL("libcuda.so.1")


class Counts(ctypes.Structure):
    """What this process has done on the card. Subtract an earlier reading to get what happened since."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "faults",
            "host_waits",  # for a stream or an event
            "device_waits",  # for all streams
            "maps",
            "unmaps",
            "uploaded_bytes",
            "downloaded_bytes",
            "stalled_nanoseconds",  # for which the default stream waited for others
            "allocated_bytes",  # now, without the context
            "peak_bytes",  # with it, since reset_peak
            "pinned_bytes",  # now
        )
    )

    def __sub__(self, earlier):
        return Counts(*(getattr(self, name) - getattr(earlier, name) for name, _ in self._fields_))

    def __repr__(self):
        return f"Counts({', '.join(f'{name}={getattr(self, name)}' for name, _ in self._fields_)})"


_live_counts = Counts.in_dll(_library, "standin_counts")


def counts():
    return Counts.from_buffer_copy(_live_counts)


def reset_peak():
    """The next allocation sets it anew."""
    _live_counts.peak_bytes = 0


def _function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, _library))


enqueue = _function("standin_enqueue", None, c_void_p, c_double)
check_access = _function("standin_access", None, c_void_p, c_uint64, c_size_t, c_bool, c_char_p)
shadow_address = _function("standin_bytes_at", c_uint64, c_uint64)
host_seconds = _function("standin_host_seconds", c_double)
