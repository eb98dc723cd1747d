"""Runs a script as one rank, and then leaves without shutting Python down.

While a mesh holds its group, gloo's threads outlive destroy_process_group. One that frees its last
tensor during the shutdown aborts the process, as on a busy machine: pytorch/pytorch#190489.

No test destroys its group either. On torch 2.6 the group's destructor holds the GIL and waits for
those threads, so one that needs the GIL to free a tensor hangs the process.
"""

import faulthandler
import os
import runpy
import sys

faulthandler.enable()
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
sys.stdout.flush()
os._exit(0)
