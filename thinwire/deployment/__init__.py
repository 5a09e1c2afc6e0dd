"""The commands for real devices: `thinwire federate`, `server` and `device`."""
