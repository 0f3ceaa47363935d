"""Keeps what earlier tests have left in the heap out of measurements of the process."""

from contextlib import ExitStack

from lowtide.devices import heap, host


def give_back_large_blocks():
    """Plug the heap's holes anew at the start of each measurement."""
    heap.map_blocks_from(heap.SMALL_THRESHOLD)
    plugs, reset_peak = ExitStack(), host.reset_peak

    def plug_and_reset():
        plugs.close()
        plugs.enter_context(heap.holes_plugged())
        return reset_peak()

    host.reset_peak = plug_and_reset
