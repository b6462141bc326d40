import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.heavy

# glibc keeps a chance amount of what is freed, tens of megabytes here, until it is trimmed.
PROGRAM = """
import ctypes, psutil, torch
from backends.pytorch.linear import Projection

products = [Projection({"a": torch.nn.Linear(576, size)}) for size in (64, 96)]
for rows in range(1, 400):
    for each in products:
        each.apply(torch.ones(rows, 576))
    if rows in (150, 399):
        ctypes.CDLL(None).malloc_trim(0)
        print(psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc_trim")
def test_steps_of_ever_new_sizes_do_not_make_memory_grow():
    """It grows by 3 MB, and by 155 MB if either cache of oneDNN's code is left at its default."""
    early, late = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert late - early < 20e6
