"""Bad input for `benchmarks.deployment refusals`: damaged frames, and a request to a peer port.

python -m benchmarks.spoiled HOST FOLDER_WITH_KEYS FOLDER_WITH_AUTHORITY
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import NDArray

from fl_app.client.peer_links import PeerLinks
from fl_app.federation import folders
from strategies.consensus.direct.requests import Request
from thinwire_link import parse
from thinwire_link.common.errors import FederationError
from thinwire_link.protocol.frames import DownFrame, UpFrame

_CUT_ROUND, _LONG_ROUND = 2, 3


@dataclass(frozen=True)
class Spoiled:
    """Half precision. Where SPOIL is set, one round's frames are cut and another's made long."""

    def __post_init__(self) -> None:
        if os.environ.pop("SPOIL", ""):
            for frame in (DownFrame, UpFrame):
                _spoil(frame)

    def encode(self, arrays: Sequence[NDArray], seed: int) -> bytes:
        return parse("float16").encode(arrays, seed)

    def decode(self, payload: bytes, like: Sequence[NDArray], seed: int) -> list[NDArray]:
        return parse("float16").decode(payload, like, seed)


def _spoil(kind: type) -> None:
    honest = kind.to_bytes

    def to_bytes(frame: DownFrame | UpFrame) -> bytes:
        data = honest(frame)
        if len(data) < 100 and kind is DownFrame:
            return data
        cut = data[:-9] if kind is DownFrame else data + b"\xff" * 9
        return {_CUT_ROUND: cut, _LONG_ROUND: data + bytes(20 << 20)}.get(frame.server_round, data)

    kind.to_bytes = to_bytes


def request_packet(host: str, keys: Path, trusted: Path) -> None:
    """Ask device 0 for a packet, with the keys in one folder."""
    settings = folders.DeviceSettings.read(keys)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(keys, Path(scratch, "keys")))
        shutil.copy(trusted / folders.AUTHORITY, folder)
        links = PeerLinks(folder, settings, bytes(8), {0: f"{host}:{settings.peer_port}"}, 1 << 24)
    try:
        links.ask(0, Request(4, 4).to_bytes(), 10)
    except FederationError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    request_packet(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
