"""The local engine's grid. It forks, so each test runs in a new process without threads."""

import subprocess
import sys

SCRIPT = """
import os, time
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from simulations.engines.local_grid import LocalGrid
from thinwire_link.common.flower_internals import act_as_server, serialized_size

app = ClientApp()

@app.query()
def answer(message, context):
    if "die" in message.content:
        os._exit(1)
    seen = context.state.get("seen", {}).get("seen", []) + [message.content["n"]["n"]]
    context.state["seen"] = ConfigRecord({"seen": seen})
    time.sleep(0.01)
    said = {"seen": seen, "shard": context.node_config["partition-id"], "process": os.getpid()}
    return Message(RecordDict({"said": ConfigRecord(said)}), reply_to=message)

act_as_server(1)
grid = LocalGrid(app, 1, {}, nodes=3, workers=2)
nodes = list(grid.get_node_ids())
contents = [RecordDict({"n": ConfigRecord({"n": n})}) for n in range(4)]
asked = [Message(content, node, "query") for node in nodes for content in contents]
said = [reply.content["said"] for reply in grid.send_and_receive(asked, timeout=60)]
expected = [(shard, list(range(n + 1))) for shard in range(3) for n in range(4)]
assert sorted((each["shard"], each["seen"]) for each in said) == expected
assert len({each["process"] for each in said} - {os.getpid()}) == 2
counted = RecordDict({**contents[0], "arrays": ArrayRecord([np.ones(9)])})
serialized_size(counted)
[reply] = grid.send_and_receive([Message(counted, nodes[0], "query")])
assert reply.has_content()
[reply] = grid.send_and_receive([Message(RecordDict({"die": ConfigRecord()}), nodes[0], "query")])
assert reply.has_error()
"""


def test_a_node_keeps_its_state_and_its_order_on_any_worker():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
