"""Packets that go straight from device to device."""
