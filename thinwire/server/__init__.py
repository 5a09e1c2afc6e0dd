"""`thinwire server` and `thinwire status`: the server's end of the link to real devices."""
