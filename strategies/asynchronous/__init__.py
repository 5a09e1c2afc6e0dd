"""The asynchronous parameter server. Start with `fedbuff`."""
