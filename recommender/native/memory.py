"""Anonymous memory mappings, and returning freed heap memory to the operating system."""

import ctypes
import mmap
from contextlib import suppress

MIN_MAPPED_BYTES = 2**18  # An array of at least this size gets its own mapping.
_HUGE_PAGE_BYTES = 2**21

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


class AnonymousMapping(mmap.mmap):
    """Zero-filled pages that use physical memory only once written, and are unmapped when unreferenced."""

    @classmethod
    def allocate(cls, byte_count: int) -> AnonymousMapping:
        """Return a private mapping of `byte_count` bytes."""
        return cls(-1, byte_count, flags=mmap.MAP_PRIVATE)

    def advise_huge_pages(self, byte_count: int) -> None:
        """Request huge pages, for faster random access, for the first `byte_count` bytes to be written."""
        if byte_count >= _HUGE_PAGE_BYTES:
            with suppress(AttributeError, OSError):  # Not every system supports huge pages.
                self.madvise(mmap.MADV_HUGEPAGE, 0, byte_count - byte_count % mmap.PAGESIZE)


def release_freed_memory() -> None:
    """Return freed heap pages to the system. The C allocator otherwise retains a large batch's peak."""
    if _malloc_trim:
        _malloc_trim(0)
