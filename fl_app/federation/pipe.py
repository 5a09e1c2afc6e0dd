"""What passes between `thinwire device` and the trainer that it starts. It imports no library."""

import struct

STATE = "state"
"""The subfolder for all that a server or a device writes while it runs."""
REMOVED = "removed.json"
"""In that folder on a device: the shards that have been removed from the federation."""
HEADER = struct.Struct("<qQQ")
"""A request's or reply's number, and the lengths of the head and the body that follow."""
SETTINGS, FINISH = -1, -2
"""The numbers of the run's settings, and of the order to save and to end."""
