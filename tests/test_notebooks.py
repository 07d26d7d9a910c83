"""The notebooks run, and their stored copies are fit to read.

Run as a script, this file executes them again in place: all, or those that are named.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
REFRESH = "execute it again with `python tests/test_notebooks.py`"
LARGEST = 500_000  # bytes
LOCAL_PATH = re.compile(r"(?<![\w.<:/])/(home|Users|root|tmp|var|usr|opt)/|site-packages")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def execute(path):
    """The notebook, run in an empty folder. `jupyter execute` would store each cell's timings."""
    import nbformat
    from jupyter_client import AsyncKernelManager
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # With no folders to search, the kernel is this Python and not one that the user installed.
        kernel = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")
        kernel.kernel_spec_manager.kernel_dirs = []
        client = NotebookClient(
            notebook, kernel, timeout=600, record_timing=False, coalesce_streams=True
        )
        client.execute(cwd=folder, cleanup_kc=True)
    return notebook


def stored(path):
    return json.loads(path.read_text(encoding="utf-8"))


def cells(notebook, kind):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


def outputs(notebook):
    return [output for cell in cells(notebook, "code") for output in cell["outputs"]]


def shown(notebook, media_type):
    data = [output.get("data", {}) for output in outputs(notebook)]
    return ["".join(bundle[media_type]) for bundle in data if media_type in bundle]


def complaints(notebook):
    return [
        output
        for output in outputs(notebook)
        if output["output_type"] == "error" or output.get("name") == "stderr"
    ]


@pytest.mark.notebooks
@each_notebook
def test_it_runs_and_shows_the_current_source(path):
    pytest.importorskip("nbclient", reason="needs the notebooks extra")
    fresh = execute(path)
    assert not complaints(fresh)
    assert shown(fresh, "text/markdown") == shown(stored(path), "text/markdown"), REFRESH


@each_notebook
def test_it_is_stored_executed_from_top_to_bottom(path):
    notebook = stored(path)
    counts = [cell["execution_count"] for cell in cells(notebook, "code")]
    assert counts == list(range(1, len(counts) + 1)), REFRESH
    assert not complaints(notebook)
    assert shown(notebook, "image/png")


@each_notebook
def test_it_is_small_and_holds_nothing_of_the_machine_that_ran_it(path):
    notebook, text = stored(path), path.read_text(encoding="utf-8")
    assert path.stat().st_size < LARGEST
    assert notebook["metadata"].keys() == {"kernelspec", "language_info"}
    assert not any(cell["metadata"] for cell in notebook["cells"])
    assert not LOCAL_PATH.search(text)
    assert str(FOLDER.parent / "kimi_ref") not in text
    assert " at 0x" not in text


@each_notebook
def test_its_links_into_the_project_lead_somewhere(path):
    prose = "".join("".join(cell["source"]) for cell in cells(stored(path), "markdown"))
    links = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert links
    assert [link for link in links if not (FOLDER / link).exists()] == []


def test_the_readme_lists_every_notebook():
    listed = re.findall(r"\]\((\S+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed
    assert listed == [path.name for path in NOTEBOOKS]


if __name__ == "__main__":
    import nbformat

    for path in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(execute(path), path)
        print(path)
