"""Render the notebooks as the docs site, in _proc/_docs. Quarto must be on PATH.

With --manual, every notebook is processed, but the pages under "Source" are not rendered.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from plotly.offline import get_plotlyjs
from sync import PROJECT_DIRECTORY, run_tool


def omit_source_pages() -> None:
    """Limit the processed project to the first page, the sections, the guides and the tutorials."""
    path = Path("_proc/_quarto.yml")
    manual_patterns = '"index.ipynb", "0*.ipynb", "1*.ipynb", "guides/*.ipynb", "tutorials/*.ipynb"'
    text = path.read_text(encoding="utf-8").replace('"**/*.ipynb"', manual_patterns)
    path.write_text(text, encoding="utf-8")
    sidebar_path = Path("_proc/sidebar.yml")
    manual_entries = sidebar_path.read_text(encoding="utf-8").partition("- section: Source")[0]
    sidebar_path.write_text(manual_entries, encoding="utf-8")


def main() -> None:
    os.chdir(PROJECT_DIRECTORY)
    os.environ |= {"IRFAIL_DOCS": "1", "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    Path("nbs/plotly.min.js").write_text(get_plotlyjs(), encoding="utf-8")
    shutil.rmtree("_proc", ignore_errors=True)  # nbdev would keep pages whose code has changed
    run_tool("python", "scripts/nbdev_command.py", "nbdev_proc_nbs")
    if sys.argv[1:] == ["--manual"]:
        omit_source_pages()
    subprocess.run(["quarto", "render", "_proc", "--quiet"], check=True)


if __name__ == "__main__":
    main()
