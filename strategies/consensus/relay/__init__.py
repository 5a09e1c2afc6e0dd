"""Packets that the server carries from node to node."""
