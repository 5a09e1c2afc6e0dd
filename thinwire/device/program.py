"""`thinwire device`: checks a device, and then keeps it connected to its server.

This process lives for months, so it loads neither Flower nor the data. Other processes do that.
"""

import asyncio
import logging
import os
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

from fl_app.federation.pipe import STATE
from thinwire.device import allowance
from thinwire.device.connection import DeviceLink, Identity, Refused, Unreachable
from thinwire.device.training_process import TrainingProcess
from thinwire.service import log_to_terminal, sole_user, stop_on_signals, user_error
from thinwire.stream.session import first_to_end

_DAY = 86_400
_log = logging.getLogger("thinwire")


class Checked(BaseModel):
    """What `checks` has found in a device's folder: its settings, or else a `problem`."""

    identity: Identity | None = None
    limit: int = 0
    data: str = ""
    privacy: str = ""
    runs_code: bool = False
    trouble: str = ""
    """Why its log cannot be trained on at the moment."""
    problem: str = ""


def start(folder: Path, data: str = "", *, only_check: bool = False) -> None:
    """Check the device, and then serve runs until interrupted. It waits for an absent server."""
    log_to_terminal()
    data = os.path.abspath(os.path.expanduser(data)) if data else ""
    command = [sys.executable, "-P", "-m", "thinwire.device.checks", str(folder), data]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if output.returncode:
        raise user_error(f"{folder} could not be checked", bad_input=False)
    checked = Checked.model_validate_json(output.stdout.splitlines()[-1])
    if not checked.identity or (only_check and checked.trouble):
        raise user_error(checked.problem or checked.trouble, bad_input=True)
    with sole_user(folder):
        _log.info("Data:        %s", checked.data or f"none yet; {checked.trouble}")
        if checked.privacy:
            _log.info("Privacy:     %s", checked.privacy)
        if checked.runs_code:
            _log.info("Code:        it runs what the server sends; accept-code = false stops that")
        usage = allowance.Allowance(folder / STATE / allowance.FILE, checked.limit)
        if usage.limit:
            _log.info("Allowance:   %s", usage)
        node = {"partition-id": checked.identity.shard, "device": str(folder), "data": data}
        trainer = TrainingProcess(folder / STATE, node, checked.runs_code)
        try:
            asyncio.run(_serve(checked.identity, usage, trainer, only_check, command))
        except (Refused, Unreachable) as error:
            raise user_error(str(error), bad_input=getattr(error, "needs_user", False)) from None
        finally:
            usage.save()


async def _serve(
    identity: Identity,
    usage: allowance.Allowance,
    trainer: TrainingProcess,
    only_check: bool,
    checks: list[str],
) -> None:
    link = DeviceLink(identity, usage, trainer)
    if only_check:
        await link.check()
        _log.info("Connection:  %s answers, and accepts this device", identity.server)
        return
    stop = stop_on_signals()
    working = asyncio.create_task(trainer.serve())
    try:
        await first_to_end(link.serve(stop), asyncio.shield(working), _check_daily(checks, trainer))
    finally:
        await trainer.finish()


async def _check_daily(command: list[str], trainer: TrainingProcess) -> None:
    """Look at the log again, for `thinwire status`. A run does so by itself."""
    while True:
        await asyncio.sleep(_DAY)
        if not trainer.is_running:
            process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)
            await process.wait()
