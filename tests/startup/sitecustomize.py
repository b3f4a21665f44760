"""Every interpreter that a test starts runs this first.

Importing a trainer and ending again takes a third longer if the garbage collector keeps going over all its objects.
"""

import atexit
import gc
import sys

gc.set_threshold(50_000)
atexit.register(lambda: "transformers" in sys.modules and gc.freeze())
