"""The real apps on a federation's folders, with every message packed, in one process."""

from flwr.app import Context, Message, RecordDict

from fl_app import client_app, server_app
from fl_app.federation.folders import RUN_KEY
from fl_app.grids import packing
from fl_app.grids.device_grid import DeviceGrid
from simulations.settings import gather
from tests.support import LocalGrid, table
from thinwire.cli import main

SETTINGS = {"model": "tests.own:small", "local-steps": 2, "node-evaluation": "none"}


class Devices(DeviceGrid):
    """The last of the devices connects only once a round `late` has been trained."""

    def __init__(self, folder, nodes, settings, late=0):
        self.folder, self.late = folder, late
        self.inner = LocalGrid(self.answer, nodes, settings, absent=[nodes - 1] * bool(late))

    def begin(self, key, config, parcels):
        """A device that gets no files takes code, as under Flower's SuperNode."""
        super().begin(key, config, parcels)
        self.parcels, self.parcel = parcels, parcels[0]
        self.inner.run_config["model"] = config.start_model or config.model
        self.inner.run_config["start-model"] = ""
        for shard, parcel in enumerate(parcels):
            for name, data in parcel.files().items():
                (self.files(shard) / name).parent.mkdir(parents=True, exist_ok=True)
                (self.files(shard) / name).write_bytes(data)

    def files(self, shard):
        return self.folder / f"files-{self._key.hex()}-{shard}"

    def note_refusal(self, node, cause):
        return self.inner.contexts[node].node_config["partition-id"]

    def answer(self, message, context):
        shard = context.node_config["partition-id"]
        if self.files(shard).exists():
            context.node_config["files"] = str(self.files(shard))
        context.node_config["device"] = str(self.folder / f"device{shard}")
        context.node_config[RUN_KEY] = self._key.hex()
        _, content = packing.unpack(*packing.pack("", message.content))
        reply = client_app.app(Message(content=content, metadata=message.metadata), context)
        return packing.unpack_reply(*packing.pack_reply(reply), message)

    def change_settings(self, config):
        self.inner.run_config["pooled-range"] = config.pooled_range

    def note_trained(self, server_round, shards):
        if self.late and server_round == self.late:
            self.inner.join(self.inner.nodes - 1)

    def get_node_ids(self):
        return self.inner.get_node_ids()

    def push_messages(self, messages):
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids):
        return self.inner.pull_messages(message_ids)


class Lab:
    """A federation in a `folder`, with the run folder beside it. `grid` is that of the last run."""

    def __init__(self, parent):
        self.folder, self.parent = parent / "lab", parent

    def federate(self, nodes, *options):
        places = ["--out", str(self.folder), "--server", "a", "--nodes", str(nodes)]
        assert main(["federate", *places, *options]) == 0

    def __call__(self, nodes, late=0, out="run", tamper=None, **settings):
        if not self.folder.exists():
            self.federate(nodes)
        given = {"federation": str(self.folder), "output-dir": str(self.parent / out), **SETTINGS}
        given |= {key.replace("_", "-"): value for key, value in settings.items()}
        config = gather(None, given, None)[0].as_run_config()
        self.grid = (devices := Devices(self.folder, nodes, config, late)).inner
        self.devices = devices
        self.grid.tamper = tamper or self.grid.tamper
        server_app.app(devices, Context(1, 0, {}, RecordDict(), config))
        return table(self.parent / out, "nodes")
