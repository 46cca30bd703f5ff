"""Passes frames between two tap devices, each after a delay, until its input closes.

    python delay_line.py MILLISECONDS TAP TAP

Not every kernel has netem. The taps take TCP's segments of 64 KiB whole, as a network card does,
so the line adds delay and little work.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 1, 2


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), flags))
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def relay(delay, first, second):
    other, line = {first: second, second: first}, deque()
    while True:
        pause = max(line[0][0] - time.monotonic(), 0) if line else None
        for tap in select.select([first, second, sys.stdin], [], [], pause)[0]:
            if tap is sys.stdin:
                return
            line.append((time.monotonic() + delay, other[tap], os.read(tap, 1 << 17)))
        while line and line[0][0] <= time.monotonic():
            os.write(*line.popleft()[1:])


if __name__ == "__main__":
    taps = list(map(open_tap, sys.argv[2:]))
    print("ready", flush=True)
    relay(float(sys.argv[1]) / 1000, *taps)
