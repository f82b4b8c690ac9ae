"""Run the notebooks, all by default, and fail on the first error."""

import argparse
import time
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).parent


def is_progress(output):
    """Progress bars and download logs are widgets, or go to stderr."""
    return output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in output.get("data", {})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
parser.add_argument("--write", action="store_true", help="keep the new outputs, to commit them")
options = parser.parse_args()

for path in options.notebooks:
    notebook, start = nbformat.read(path, 4), time.perf_counter()
    client = nbclient.NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    client.execute(cwd=FOLDER)
    print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
    if options.write:
        notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if not is_progress(output)]
        nbformat.write(notebook, path)
