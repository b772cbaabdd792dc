"""On the `PYTHONPATH` of every process that a test starts.

Looking for cycles among the objects of torch and transformers takes a quarter of a short process's time: in full
collections while they are imported, and again at exit.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
if not os.environ.get("PIPELINE_TEST_GPU"):  # transformers would import it, which takes a fifth longer
    sys.modules["torchao"] = None
