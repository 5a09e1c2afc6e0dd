"""Federated learning over thin links."""
