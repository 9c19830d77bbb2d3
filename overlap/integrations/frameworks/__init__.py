"""Makes accelerate and Lightning Fabric accept a model that we have wrapped.

Both would wrap it again, and save only the first rank's experts. Neither has a hook for that, so a
few of their methods are wrapped. For any other model those do what they did.
"""

import sys

from overlap.integrations.frameworks.accelerate import adapt_accelerate
from overlap.integrations.frameworks.fabric import adapt_fabric


def adapt_frameworks() -> None:
    """Those that the program has imported, for the rest of the process."""
    if "accelerate" in sys.modules:
        adapt_accelerate()
    for package in ("lightning_fabric", "lightning.fabric"):
        if package in sys.modules:
            adapt_fabric(package)
