"""Gives a host a wall clock of its own: the machine's, plus the seconds in a file."""

import mmap
import os
import time

with open(os.environ["CLOCK_SHIFT_FILE"], "rb") as file:
    shift = memoryview(mmap.mmap(file.fileno(), 8, prot=mmap.PROT_READ)).cast("q")
real_ns = time.time_ns
time.time_ns = lambda: real_ns() + shift[0] * 10**9
time.time = lambda: real_ns() / 1e9 + shift[0]
