"""Carries Ethernet frames between two tap devices as a slow, late and lossy link would.

    python -m benchmarks.bad_link TAP TAP BITS_PER_SECOND ONE_WAY_SECONDS LOSS SEED

It does what `tc netem` does, for kernels that lack it.
"""

import asyncio
import fcntl
import os
import random
import struct
import sys

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_QUEUE_SECONDS = 5.0
"""A frame that would wait longer than this for the link is dropped, as by a modem's buffer."""


def _open(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


async def carry(taps: list[int], rate: float, delay: float, loss: float, seed: float) -> None:
    """Carry frames both ways, for ever."""
    loop, rng, free = asyncio.get_running_loop(), random.Random(seed), dict.fromkeys(taps, 0.0)

    def forward(source: int, target: int) -> None:
        frame, now = os.read(source, 1 << 16), loop.time()
        if free[source] - now < _QUEUE_SECONDS:
            free[source] = max(free[source], now) + 8 * len(frame) / rate
            if rng.random() >= loss:
                loop.call_at(free[source] + delay, os.write, target, frame)

    for source, target in (taps, taps[::-1]):
        loop.add_reader(source, forward, source, target)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(carry(list(map(_open, sys.argv[1:3])), *map(float, sys.argv[3:])))
