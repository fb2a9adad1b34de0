"""Python runs this first in each process that a test starts, since conftest.py puts it on the path.

By default, a quarter of the time to import PyTorch and exit goes to the garbage collector.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
