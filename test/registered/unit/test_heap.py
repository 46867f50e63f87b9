import subprocess
import sys

BURST = """
import threading, psutil
from runtime.heap import share_one_heap, trim_heap

def burst():
    pieces = [b"x" * (4 << 20) for _ in range(5)]
    together.wait()

share_one_heap()
bytes(30 << 20)  # from now on, `malloc` takes such sizes from its heaps
before, together = psutil.Process().memory_info().rss, threading.Barrier(4)
threads = [threading.Thread(target=burst) for _ in range(4)]
[each.start() for each in threads], [each.join() for each in threads]
trim_heap()
print(psutil.Process().memory_info().rss - before >> 20)
"""


def test_what_threads_have_freed_goes_back_to_the_kernel():
    assert int(subprocess.check_output([sys.executable, "-c", BURST])) < 8  # of 80 MiB
