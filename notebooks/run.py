"""Execute the notebooks against this checkout. An error, a warning or a local path in an output fails the run."""

import argparse
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent
LOCAL_PATHS = [f"{path}/" for path in (ROOT, sys.prefix, tempfile.gettempdir())]


def execute(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")  # no network port
        client = NotebookClient(notebook, kernel, timeout=600, record_timing=False, coalesce_streams=True)
        client.execute(cwd=ROOT, cleanup_kc=True)  # there `import hmops` finds the checkout
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        if output.get("name") == "stderr" or any(local in text for local in LOCAL_PATHS):
            sys.exit(f"{path.name} printed a warning or a local path:\n{text}")
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(ROOT.glob("notebooks/*.ipynb")))
    parser.add_argument("--write", action="store_true", help="store the new outputs")
    args = parser.parse_args()
    for path in args.notebooks:
        notebook = execute(path)
        if args.write:
            nbformat.write(notebook, path)
        print(f"{path.name} ran")


if __name__ == "__main__":
    main()
