"""Turns an operation's arithmetic and memory traffic into estimated seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """How fast a device works."""

    flops: float
    """Floating-point operations a second, in matrix products and convolutions."""
    bandwidth: float
    """Bytes read or written a second."""
    launch: float
    """Seconds to start any kernel."""

    def seconds(self, flops: float, traffic: float) -> float:
        return self.launch + flops / self.flops + traffic / self.bandwidth


# Only the proportions steer a plan, so typical devices are close enough.
CPU = Rates(flops=3e11, bandwidth=4e10, launch=2e-6)
ACCELERATOR = Rates(flops=2e13, bandwidth=8e11, launch=5e-6)
