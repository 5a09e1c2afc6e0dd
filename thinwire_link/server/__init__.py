"""The server's end of a link."""
