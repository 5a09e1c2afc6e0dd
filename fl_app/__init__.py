"""The Flower app: its config, its ServerApp and ClientApp, and the run folder."""
