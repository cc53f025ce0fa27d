"""Every Python block of the README and the manual runs, and every relative link resolves."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCKS = {
    page: re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) for page, text in PAGES.items()
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCKS[page]], ids=lambda page: page.stem
)
@pytest.mark.slow
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    for block_index, block in enumerate(BLOCKS[page], 1):
        exec(compile(block, f"{page.name}, block {block_index}", "exec"), namespace)
    plt.close("all")


def test_links_resolve():
    links = [
        (page, link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^):]+)\)", text)
    ]
    assert links
    for page, link in links:
        relative_path, _, anchor = link.partition("#")
        target = (page.parent / relative_path).resolve() if relative_path else page
        assert target.exists(), f"{page.name} links to {link}"
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.slow
def test_demo_shows_that_noise_and_cost_raise_polarity(capsys):
    runpy.run_module("lensjax", run_name="__main__")
    stdout = capsys.readouterr().out
    baseline, with_noise, with_cost = map(float, re.findall(r'"hidden" ([\d.]+)', stdout))
    assert min(with_noise, with_cost) > baseline + 0.05
    assert max(map(float, re.findall(r"error ([\d.]+)", stdout))) < 0.5
