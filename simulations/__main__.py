"""`python -m simulations` is `thinwire`."""

import sys

from simulations.cli import main

sys.exit(main())
