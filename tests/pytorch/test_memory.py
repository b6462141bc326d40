import subprocess
import sys

PROGRAM = """
import psutil, torch
from backends.pytorch.linear import Projection

products = [Projection({"a": torch.nn.Linear(576, size)}) for size in (64, 96)]
for rows in range(1, 400):
    for each in products:
        each.apply(torch.ones(rows, 576))
    if rows in (150, 399):
        print(psutil.Process().memory_info().rss)
"""


def test_steps_of_ever_new_sizes_do_not_make_memory_grow():
    early, late = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert late - early < 40e6
