"""The network diagram."""

import itertools

from matplotlib.text import Annotation

import lensjax as lj
from lensjax import plot
from tests.conformance.descriptions import load_published_model


def get_boxes(ax):
    return {
        text.get_text().split("\n")[0]: text
        for text in ax.texts
        if not isinstance(text, Annotation)
    }


def get_arrows(ax):
    """Return the source, target, arrow style and line style of each arrow except self-loops."""
    names = {box.get_position(): name for name, box in get_boxes(ax).items()}
    arrows = [text for text in ax.texts if isinstance(text, Annotation) and text.xycoords == "data"]
    return {
        (
            names[arrow.xyann],
            names[arrow.xy],
            arrow.arrowprops["arrowstyle"],
            arrow.arrowprops["linestyle"],
        )
        for arrow in arrows
    }


def test_every_group_and_connection_is_drawn_with_inputs_at_the_bottom():
    network = lj.Network(
        [
            lj.Group("in", 2, "INPUT"),
            lj.Group("context", 3, "ELMAN"),
            lj.Group("hidden", 3),
            lj.Group("out", 1, "OUTPUT"),
            lj.Group("$clean$", 1),
        ],
        [
            lj.connect(["in", "context"], "hidden"),
            lj.connect(["in", "hidden", "out"], "out"),
            lj.connect("out", "$clean$", bidirectional=True),
            lj.elman_connect("hidden", "context"),
        ],
    )
    ax = plot.network(network)
    assert get_arrows(ax) == {
        ("in", "hidden", "-|>", "-"),
        ("context", "hidden", "-|>", "-"),
        ("hidden", "context", "-|>", "--"),
        ("in", "out", "-|>", "-"),
        ("hidden", "out", "-|>", "-"),
        ("out", r"\$clean\$", "<|-|>", "-"),
    }
    boxes = get_boxes(ax)
    self_loop_anchors = [
        text.xycoords
        for text in ax.texts
        if isinstance(text, Annotation) and text.xycoords != "data"
    ]
    assert self_loop_anchors == [boxes["out"].get_bbox_patch()]
    assert [boxes[name].get_position()[1] for name in ("in", "hidden", "out")] == [0, 1, 2]
    assert boxes["hidden"].get_text() == "hidden\n3 units"


def test_boxes_of_fourteen_groups_do_not_overlap(reference):
    _, network, _ = load_published_model(reference, "jackson")
    ax = plot.network(network)
    ax.figure.canvas.draw()
    extents = [box.get_bbox_patch().get_window_extent() for box in get_boxes(ax).values()]
    assert len(extents) == 14
    assert not any(first.overlaps(second) for first, second in itertools.combinations(extents, 2))
