"""The server's end of a link. Start with `link`, and for synchronous rounds go on to `rounds`."""
