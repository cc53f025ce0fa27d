"""Notebooks 2 to 7 run, are committed with outputs, and produce the results that they state."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"

# Each runs after the last cell. The margins allow for rounding differences between machines.
ASSERTION_CELLS = {
    "02-output-types": """
solved = (run.history["error"][:, -1] < 0.1).reshape(20, 2).sum(0)
assert solved[0] == 20 and solved[1] < 8, solved
""",
    "03-polarity": """
mean = {name: polarity.mean() for name, (_, polarity) in (by_size | by_intervention).items()}
assert mean[32] + 0.15 < mean[2] < mean[3] - 0.15, mean
assert mean[32] < mean[32, "noise", 4.0] < 0.8 < 0.9 < mean[32, "cost", 0.01], mean
assert mean[3, "noise", 0.5] > mean[3] + 0.05, mean
""",
    "04-elman-grammar": """
for proportions in shares.values():
    first, second, third = proportions.mean(0)
    assert min(first, second) > 0.85 and 0.55 < third < first, proportions
""",
    "05-hub-and-spoke": """
assert settled.all() and ticks[:, frequent].mean() < ticks[:, ~frequent].mean()
assert np.abs(compute_recall(result, slice(None))[:, :4]).max() < 1e-5
broad, fine = (values.mean(0) for values in scores.values())
assert fine[0] > 0.95 and (broad[1:] > fine[1:]).all(), (broad, fine)
""",
    "06-kohonen-boltzmann-interactive": """
assert quantization.mean() < 0.065 and topographic.mean() < 0.03 and accuracy.min() > 0.95
t, r = np.asarray(result.outputs["letters"])[:, -1, list(competitors)].T
assert t[0] > 1.8 * r[0] and r[1] > 1.8 * t[1] and abs(t[2] - r[2]) < 1e-6, (t, r)
""",
    "07-compiled-experiments": """
neither, noise, cost = polarity.mean(-1)
assert is_solved.mean() > 0.98 and (noise > neither).all() and (cost > neither).all()
assert noise[1] > cost[1] and noise[-1] < cost[-1] and neither[-1] > neither[0] + 0.2
assert deviations[0] > 1 and deviations[1] < 0.15 and errors[1] < 1, (deviations, errors)
""",
}


def get_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_images(notebook):
    return sum("image/png" in output.get("data", {}) for output in get_outputs(notebook))


@pytest.mark.parametrize("name", ASSERTION_CELLS)
def test_notebook_runs_and_matches_its_text(name, tmp_path, monkeypatch):
    path = NOTEBOOK_DIRECTORY / f"{name}.ipynb"
    committed, notebook = nbformat.read(path, 4), nbformat.read(path, 4)
    assert path.stat().st_size < 300_000
    assert all(cell.execution_count for cell in committed.cells if cell.cell_type == "code")

    monkeypatch.delenv("MPLBACKEND", raising=False)  # Otherwise the kernel outputs no images.
    # A concurrent cache write would cause a UserWarning in the kernel, which has no filter for it.
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
    notebook.cells.append(nbformat.v4.new_code_cell(ASSERTION_CELLS[name]))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    assert count_images(notebook) == count_images(committed) > 0
    assert [
        output.text for output in get_outputs(committed) if output.get("name") == "stderr"
    ] == []
    assert [
        output.text for output in get_outputs(notebook) if "UserWarning" in output.get("text", "")
    ] == []
