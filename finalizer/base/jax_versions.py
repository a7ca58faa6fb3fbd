"""The two versions of a JAX module, and the newest of each that TF Serving 2.19 takes."""

from __future__ import annotations

import re

OLDER_MODULE_VERSION = 9  # Of the op XlaCallModule.
OLDER_STABLEHLO = "1.8.0"  # Later ones have another `sqrt`, `exponential` and `composite`.
# MLIR bytecode begins with its magic number, its own version, and the name of its producer.
_HEADER = re.compile(rb"ML\xefR.{1,9}?StableHLO_v(\d+\.\d+\.\d+)\x00", re.DOTALL)


def stablehlo_version(module: bytes) -> str | None:
    """None unless the module is in StableHLO's portable form."""
    header = _HEADER.match(module)
    return header[1].decode() if header else None
