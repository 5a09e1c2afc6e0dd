"""`python -m simulations` is an earlier name of `python -m thinwire`."""

import runpy

runpy.run_module("thinwire", run_name="__main__")
