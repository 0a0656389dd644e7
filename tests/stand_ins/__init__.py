"""Devices that are not the CPU but compute there, and count what a GPU would pay for.

They count; they do not time. Their sums round as the CPU's do.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Bill:
    launches: int = 0
    #: Times that the host stood still until the device had finished.
    waits: int = 0
    #: Bytes of every operand and result.
    traffic: int = 0
    #: Operations in matrix products, by the dtype of their operands.
    arithmetic: Counter = field(default_factory=Counter)
    calls: Counter = field(default_factory=Counter)
    largest: int = 0


_open = []
#: The bytes past which one allocation fails.
memory = {"limit": np.inf}


@contextmanager
def billed():
    _open.append(Bill())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def charge(name, operands=(), results=(), *, launch=True, waits=False, product=None):
    """Note a call. `product` is the dtype of a matrix product and the length of its sums."""
    for bill in _open:
        bill.calls[name] += 1
        bill.waits += waits
        if launch:
            bill.launches += 1
            bill.traffic += sum(x.nbytes for x in (*operands, *results))
            bill.largest = max([bill.largest, *(x.nbytes for x in results)])
        if product:
            bill.arithmetic[product[0]] += 2 * product[1] * int(np.prod(results[0].shape))


def exceeds_memory(results):
    return any(x.nbytes > memory["limit"] for x in results)
