"""The files in the folders of a federation's server and devices, and their settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import tomli_w
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from clients.privacy import DPSGD
from clients.privacy import parse as parse_privacy
from fl_app import atomic, migration
from fl_app.federation.pipe import STATE as STATE
from strategies.registry import MAX_NODES
from strategies.text_file import read_toml
from thinwire_link.codecs.catalog import parse_built_in
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError
from thinwire_link.secure import MOST_DEMANDED, USUAL_LEAST_NODES

FORMAT = 3
AUTHORITY, CERTIFICATE, TLS_KEY = "ca.pem", "certificate.pem", "tls.key"
NODE_KEY, PUBLIC_KEYS = "node.key", "keys"
AUTHORITY_KEY = "authority.key"
"""It lies beside the folders of the server and the devices, and in none of them."""
RUN_KEY = "run-key"
"""In a node's config: the key of the run, if its messages do not carry it."""
RESIDENT = "resident"
"""In a node's config: one process answers all messages of a run."""
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9][\w.-]*)(?::(\d{1,5}))?", re.ASCII)


def split_address(text: str, port: int = 0) -> tuple[str, int]:
    """Return the host and the port of HOST:PORT. Without a `port` to fall back on, it needs one.

    >>> split_address("pi3.local", 9200), split_address("[::1]:80")
    (('pi3.local', 9200), ('[::1]', 80))
    """
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < (port := int(match[2] or port)) < 2**16:
        raise InputError(f"{text!r} is not an address such as laptop.local:9092 or 10.0.0.5:9092")
    return match[1], port


Address = Annotated[str, AfterValidator(lambda text: ":".join(map(str, split_address(text))))]
Port = Annotated[int, Field(gt=0, lt=2**16)]
Seconds = Annotated[float, Field(ge=1, le=86_400, strict=True)]


def _built_in(text: str) -> str:
    if text:
        parse_built_in(text)
    return text


def _privacy(text: str) -> str:
    parse_privacy(text)
    return text


def _least_nodes(value: Any) -> Any:
    if not (isinstance(value, bool) or (isinstance(value, int) and 2 <= value <= MOST_DEMANDED)):
        raise ValueError(f"should be true, false or 2 to {MOST_DEMANDED} nodes, not {value!r}")
    return value


class _SettingsFile(BaseModel):
    """The keys that the TOML files of the server and of the devices share."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        populate_by_name=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )
    FILE: ClassVar[str]

    format: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT
    id: str
    nodes: Annotated[int, Field(ge=1, le=MAX_NODES)]
    server: Address
    secure: bool = True
    accept_code: Annotated[bool, Field(strict=True)] | None = None
    """Whether a device runs code that a run sends or names. The server's is for new devices."""

    def write(self, folder: Path) -> None:
        values = self.model_dump(by_alias=True, exclude_none=True) | {"format": FORMAT}
        with atomic.replacing(folder / self.FILE) as draft:
            draft.write_text(tomli_w.dumps(values), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        if not path.is_file():
            raise InputError(f"{folder} has no {cls.FILE}; thinwire federate writes such folders")
        try:
            return cls.model_validate(migration.member_settings(read_toml(path)))
        except ValidationError as error:
            raise InputError(f"{path}: {'; '.join(notation.complaints(error))}") from None


class ServerSettings(_SettingsFile):
    """The server's file: `devices` are addresses for direct links, `settings` runs' defaults."""

    FILE: ClassVar[str] = "federation.toml"
    devices: list[Address] = []
    removed: list[Annotated[int, Field(ge=0)]] = []
    """The shards whose devices are shut out. Their numbers are not given again."""
    keep_alive: Seconds = 150.0
    """The seconds of silence after which a device pings, unless it has a setting of its own."""
    own_data: bool = False
    made_in: str = ""
    """The folder from which the paths in `settings` lead, for dealing a further shard."""
    settings: dict[str, Any] = {}

    def shut_out(self, folder: Path) -> list[int]:
        """Return the shards that are `removed`, or whose key is no longer in the `folder`."""
        keys = {path.name for path in (folder / PUBLIC_KEYS).glob("*.pem")}
        lacking = (n for n in range(self.nodes) if self.secure and f"device{n}.pem" not in keys)
        return sorted({*self.removed, *lacking})


class DeviceSettings(_SettingsFile):
    """A device's file. `data` is the path of its own data set, if it has one."""

    FILE: ClassVar[str] = "device.toml"
    shard: Annotated[int, Field(ge=0)]
    peer_port: Port
    data: str = ""
    uplink: Annotated[str, Field(max_length=200), AfterValidator(_built_in)] | None = None
    """A built-in codec, in place of the run's."""
    monthly_megabytes: Annotated[float, Field(ge=0.05, lt=1e9, strict=True)] | None = None
    keep_alive: Seconds | None = None
    privacy: Annotated[str, AfterValidator(_privacy)] | None = None
    """The budget for all runs together. The device refuses a run without `privacy`."""
    secure_aggregation: Annotated[Any, AfterValidator(_least_nodes)] = None
    """True, or the fewest nodes in a sum. The device refuses a run without secure aggregation."""

    @property
    def demand(self) -> DPSGD | None:
        """What `privacy` names."""
        return parse_privacy(self.privacy or "none")

    @property
    def least_nodes(self) -> int:
        """The fewest nodes in a sum that `secure_aggregation` demands, or 0."""
        wanted = self.secure_aggregation
        return USUAL_LEAST_NODES if wanted is True else int(wanted or 0)

    def runs_code(self, *, is_supernode: bool = False) -> bool:
        """Whether it runs code. Flower's SuperNode runs the server's app anyway."""
        return is_supernode and not self.demand if self.accept_code is None else self.accept_code


def server_folder(path: Path) -> Path:
    """Return the server's folder, given it or the federation's folder around it."""
    return path / "server" if (path / "server" / ServerSettings.FILE).is_file() else path


def node_name(shard: int) -> str:
    """Return the name in a device's certificate."""
    return f"node{shard}.thinwire.invalid"


@dataclass(frozen=True)
class DeviceFolder:
    """A device's folder. `data`, if given, overrides the data set that `device.toml` names."""

    folder: Path
    data: str = ""
    files: Path | None = None
    """Where `thinwire device` has put the run's files."""

    @property
    def own_data(self) -> str:
        """The path of the device's own data, or "" if it was dealt its samples."""
        named = self.data or DeviceSettings.read(self.folder).data
        return str(self.folder / Path(named).expanduser()) if named else ""

    @classmethod
    def of(cls, node_config: Mapping[str, Any]) -> "DeviceFolder | None":
        """Return what a SuperNode's config names as `device`, `data` and `files`."""
        if not (folder := node_config.get("device")):
            return None
        files = Path(node_config["files"]) if "files" in node_config else None
        return cls(Path(str(folder)), str(node_config.get("data", "")), files)
