"""Advice to the kernel on a stretch of the host's memory."""

import ctypes
import mmap


def advise(address: int, nbytes: int, advice: int) -> None:
    """Only for the pages that lie wholly inside it, since the others hold a neighbour's bytes too."""
    start = address + -address % mmap.PAGESIZE
    length = (address + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
