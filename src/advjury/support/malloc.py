"""This module tunes the C library's allocator, which only a process of our own may do."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back, which makes the next fault its pages in anew.

    These settings cannot be read, and so cannot be put back.
    """
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3  # from malloc.h
        libc.mallopt(trim_threshold, 512 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)
