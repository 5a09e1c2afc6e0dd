"""The Flower Grids through which a run's server sends: to simulated nodes, and to devices."""
