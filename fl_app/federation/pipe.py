"""What passes between `thinwire device` and the trainer that it starts, and what they share.

It imports no library.
"""

import struct

PROTOCOL = 2
"""A device and a server with the same number work together. It covers all that they exchange."""
STATE = "state"
"""The subfolder for all that a server or a device writes while it runs."""
REMOVED = "removed.json"
"""In that folder on a device: the shards that have been removed from the federation."""
USAGE_FILE = "usage.json"
"""In that folder on a device: the bytes that it has used in this month."""
PARCEL = "parcel"
"""Among a run's files, the folder of those that are data. All others are code."""
TO_ACCEPT_CODE = "lacks accept-code=true; if you trust the server, add that to its device.toml"
OPENING_SECONDS = 60.0
"""The time for TLS on any link. At 10 kbit/s with losses, it takes 10 to 30 s."""
PATIENT_TLS = {"grpc.min_reconnect_backoff_ms": int(1000 * OPENING_SECONDS)}
"""gRPC takes this option as the time that an attempt to connect has."""
HEADER = struct.Struct("<qQQ")
"""A request's or reply's number, and the lengths of the head and the body that follow."""
SETTINGS, FINISH = -1, -2
"""The numbers of the run's settings, and of the order to save and to end."""
