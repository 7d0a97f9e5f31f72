"""Run an nbdev command, such as `nbdev_test`, with workers that exit at once.

nbdev makes an IPython shell for each notebook, and each shell would collect garbage when its worker
exits: minutes in all, with PyTorch loaded. Workers import this file, so the patch reaches them.
"""

import sys
from importlib.metadata import entry_points

from IPython.core.interactiveshell import InteractiveShell

InteractiveShell.atexit_operations = lambda self: None  # type: ignore[method-assign]

if __name__ == "__main__":
    entry_points(group="console_scripts")[sys.argv.pop(1)].load()()
