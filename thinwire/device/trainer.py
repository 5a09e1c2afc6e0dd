"""The program that runs the ClientApp on a device, for the length of one run.

    python trainer.py DESCRIPTOR APP_FOLDER

It imports thinwire only once the run's own files are on the path, since those may bring its code.
"""

import sys

if __name__ == "__main__":
    sys.path.insert(0, sys.argv[2])
    from fl_app import device_app

    device_app.main(int(sys.argv[1]))
