"""Every public object is displayed as a short table, in text and in HTML."""

from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax.utils.tables import MAX_CELL_LENGTH, MAX_ROWS, Table

HTML_UNSAFE_NAME = "<b>&'x'"


def parse_html_cells(instance):
    """Return the table's cells. An unescaped name causes a parse error or a nested element."""
    root = ElementTree.fromstring(f"<div>{instance._repr_html_()}</div>")
    assert not root.findall(".//td/*")
    return [[cell.text or "" for cell in row] for row in root.iter("tr")]


@pytest.fixture(scope="module")
def instances():
    def apply_identity(state, x):
        return x

    apply_identity.__name__ = HTML_UNSAFE_NAME
    network = lj.Network([lj.Group(HTML_UNSAFE_NAME, 2, "OUTPUT SUM_SQUARED")], rand_range=0)
    examples = lj.Examples.from_arrays(targets={HTML_UNSAFE_NAME: np.ones((3, 2))})
    model = network.init(jax.random.key(0))
    result = lj.evaluate(model, examples)
    errors = np.array([[4, 2, np.nan], [4, 3, 1]])
    history = {"error": errors, "cost": errors * 0, "correct": errors * 0, "ticks": errors * 0}
    models = lj.ensemble(network, jax.random.key(0), seeds=2)
    return {
        "network": network,
        "model": model,
        "ensemble": models,
        "pipeline": lj.pipeline(lj.tanh, apply_identity),
        "examples": examples,
        "run": lj.Run(model, {name: values[1] for name, values in history.items()}),
        "runs": lj.Run(models, history, reason=np.array(["criterion", "updates"])),
        "result": result,
        "polarity": lj.polarity.update(
            lj.polarity.init({HTML_UNSAFE_NAME: (0, 1)}), {HTML_UNSAFE_NAME: np.ones(2)}
        ),
    }


@pytest.mark.parametrize(
    ("instance_name", "title", "row_prefix"),
    [
        ("network", "Network: STANDARD", [HTML_UNSAFE_NAME, "2"]),
        ("model", "Model with 2 links", [HTML_UNSAFE_NAME, "2"]),
        ("ensemble", "Ensemble of 2 models with 2 links", [HTML_UNSAFE_NAME, "2"]),
        ("pipeline", "Pipeline", [HTML_UNSAFE_NAME]),
        ("pipeline", "Pipeline", ["TANH", "basic", "-1", "1"]),
        ("examples", "3 examples, 3 events", [HTML_UNSAFE_NAME, "target", "2"]),
        ("run", "Run of 1 model", ["last error", "1"]),
        ("runs", "Run of 2 models", ["last error", "1.5 (1 to 2)"]),
        ("runs", "Run of 2 models", ["ended by", "criterion (1), updates (1)"]),
        ("result", "Result on 3 examples", ["error", "1.5"]),
        ("result", "Result on 3 examples", [f"polarity of {HTML_UNSAFE_NAME}", "0"]),
        ("polarity", "Polarity", [HTML_UNSAFE_NAME, "1"]),
    ],
)
def test_text_and_html_show_same_short_table(instances, instance_name, title, row_prefix):
    title_line, *lines = repr(instances[instance_name]).splitlines()
    rows = parse_html_cells(instances[instance_name])
    assert title_line.startswith(title)
    assert title in instances[instance_name]._repr_html_()
    assert row_prefix in [row[: len(row_prefix)] for row in rows]
    assert [line.split() for line in lines] == [" ".join(row).split() for row in rows]
    assert len(lines) <= 10


def test_correct_count_is_omitted_without_criterion(instances):
    assert "correct" not in repr(instances["result"]) + repr(instances["run"])
    model_with_criterion = lj.Network([lj.Group(HTML_UNSAFE_NAME, 2, "OUTPUT STANDARD_CRIT")]).init(
        jax.random.key(0)
    )
    assert "last correct" in repr(instances["run"].replace(model=model_with_criterion))


def test_array_summary_counts_nan_values():
    rows = [[[1, np.nan, 3]], [[np.nan] * 2]]
    assert Table("", ["x"], rows)._format_cells()[1:] == [["2 (1 to 3) and 1 nan"], ["2 nan"]]


def test_large_table_is_truncated_and_reports_omitted_rows():
    names = [f"{index}" + "x" * 200 for index in range(MAX_ROWS + 5)]
    rows = parse_html_cells(lj.Network([lj.Group(name, 1) for name in names]))
    assert len(rows) == MAX_ROWS + 2
    assert rows[-1][0] == "(5 more)"
    assert len(rows[1][0]) == MAX_CELL_LENGTH
    assert rows[1][0].endswith("...")


def test_titles_and_headers_are_escaped():
    root = ElementTree.fromstring(
        f"<div>{Table(HTML_UNSAFE_NAME, [HTML_UNSAFE_NAME], [[1]]).format_html()}</div>"
    )
    assert list(root.itertext()) == [HTML_UNSAFE_NAME, HTML_UNSAFE_NAME, "1"]
