"""How fast a device can swap to a folder."""

import math
import os
import platform

import psutil

from lowtide.backends.calibration import remembered_rates
from lowtide.graph.costs import Link
from lowtide.storage import folders
from lowtide.storage.folders import DiskRates

_LAUNCH_SECONDS = 4e-4  # two calls into Python


def disk_link(folder: str, on_cpu: bool) -> Link:
    try:
        disk = repr((platform.node(), os.stat(folder).st_dev))
    except OSError as error:
        raise folders.unwritable(folder, error) from error
    rates = remembered_rates(disk, lambda: folders.measure_rates(folder), DiskRates)
    # A kernel ends with its slowest thread, so a busy core costs more than its share.
    handling = rates.copy * max(1, (psutil.cpu_count() or 1) / 2) if on_cpu else math.inf
    return Link(rates.write, rates.read, handling, _LAUNCH_SECONDS)
