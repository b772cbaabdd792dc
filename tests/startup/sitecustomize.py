"""On the `PYTHONPATH` of every process that a test starts.

Looking for cycles among the objects of torch and transformers takes a quarter of a short process's time: in full
collections while they are imported, and again at exit.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
