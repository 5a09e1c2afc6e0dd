"""The server's end of a link: for synchronous rounds, and for single nodes."""
