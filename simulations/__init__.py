"""What a researcher runs: the command line and its experiment files."""
