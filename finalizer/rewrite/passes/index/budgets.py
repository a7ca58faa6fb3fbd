"""How many items each stage of a search scores, and for how many queries the index pays.

Costs are in units of one stored float that a matmul streams past one query. They were measured on
TensorFlow's CPU kernels, and are fixed, so that a source gives the same graph on any machine.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from finalizer.rewrite.passes.index.partitions import link_count, partition_count

LARGEST_K, USUAL_K = 1024, 10
_SCANNED_PER_SEED = 40
_QUERIES_PER_PASS = 12  # A matmul does so many in the time that it takes to read its kernel.
_PER_RANKED, _PER_CANDIDATE = 6, 300
_PER_CODE, _PER_CODE_UNCACHED, _PER_STRIDED_FLOAT = 5, 20, 250
_CACHED_FLOATS = 8 << 20  # The allocator maps a larger tensor anew for each request.
_MOST_FLOATS = 256 << 20
_OVERHEAD = 1_200_000  # That of the search's many small ops.
_MOST_SHARE = 0.7  # Of the exact search's time.


class Budget(NamedTuple):
    """For each query: `scanned` items of the nearest partitions are scored in int8, and so are the
    links of the best `seeds` of them. The `shortlist` of all those is scored exactly.

    A request of more than `queries` is searched exactly. With 0, every request is.
    """

    scanned: int
    seeds: int
    shortlist: int
    queries: int


def budget(count: int, width: int, k: int, effort: float) -> Budget:
    """More items and more results each need more work for one recall, by about the square root."""
    shortlist = k + k // 5 + 4
    # Up to half of the scanned items may be excluded, and the rest must still hold the seeds.
    scanned = max(round(effort * math.sqrt(count * max(k, USUAL_K) / USUAL_K)), 4 * shortlist)
    seeds = shortlist + scanned // _SCANNED_PER_SEED
    if not (0 < k <= LARGEST_K and scanned <= count):
        return Budget(0, 0, 0, 0)
    linked = seeds * link_count(count, width)
    widest = max(scanned, linked) * width

    def most_queries(per_code: int, floats: int) -> int:
        own = (scanned + linked) * (width * per_code + _PER_CANDIDATE)
        own += width * (shortlist * _PER_STRIDED_FLOAT + partition_count(count))
        saved_once = _MOST_SHARE * count * width - _OVERHEAD
        lost_on_each = own - _MOST_SHARE * count * (width / _QUERIES_PER_PASS + _PER_RANKED)
        if saved_once < lost_on_each:
            return 0
        room = max(1, floats // widest)
        return room if lost_on_each <= 0 else min(room, int(saved_once / lost_on_each))

    cached = most_queries(_PER_CODE, _CACHED_FLOATS) if widest <= _CACHED_FLOATS else 0
    queries = max(cached, most_queries(_PER_CODE_UNCACHED, _MOST_FLOATS))
    return Budget(scanned, seeds, shortlist, queries)
