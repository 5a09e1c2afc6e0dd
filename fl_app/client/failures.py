"""What a node tells of an error."""

import logging
import traceback

from flwr.app import Context

from fl_app.federation.folders import DeviceFolder
from thinwire_link.common.errors import ThinwireError, describe

_log = logging.getLogger("flwr")


def told(error: Exception, context: Context) -> str:
    """Log an error, and return its cause for the server.

    A library's error may quote samples, so a private node tells only its class. A simulated node's
    log is in the run folder, and so gets no text either.
    """
    if isinstance(error, ThinwireError):
        return str(error)
    is_private = context.run_config.get("privacy", "none") != "none"
    if is_private and not DeviceFolder.of(context.node_config):
        _log.error("The node failed at\n%s", "".join(traceback.format_tb(error.__traceback__)))
        return f"{type(error).__name__}; a run without privacy shows its text"
    _log.error("The node failed", exc_info=error)
    return f"{type(error).__name__}; the device's log has more" if is_private else describe(error)
