"""Cuts each request's time down to its day."""

import sys

for line in sys.stdin.readlines():
    moment, address = line.rstrip("\n").split("\t")
    print(moment.partition(":")[0], address, sep="\t")
