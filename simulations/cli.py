"""The earlier place of the `thinwire` command, which an installed script may still name."""

from importlib import import_module

main = import_module("thinwire.cli").main
