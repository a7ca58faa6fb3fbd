"""What each rule looks for, and its near misses. A pattern takes a Canvas and gives a tensor."""

import inspect

from . import columns, dense, images, masked, rates

PATTERNS = {
    name: pattern
    for module in (dense, rates, columns, images, masked)
    for name, pattern in inspect.getmembers(module, inspect.isfunction)
    if name[0] != "_" and pattern.__module__ == module.__name__
}
