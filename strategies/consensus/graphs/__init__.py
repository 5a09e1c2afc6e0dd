"""The graphs that say which nodes are neighbours."""
