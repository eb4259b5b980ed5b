import pandas
import pytest
import torch
from matplotlib import pyplot

import compolens as cl

import released


def test_one_page_holds_every_kind_of_result(tmp_path, browse):
    results = {f"<i>{kind}": released.result(kind) for kind in released.KINDS}
    others = {"concepts": cl.Concepts.from_sets([{"<i>a"}, {"b"}])}
    others["means"] = pandas.DataFrame({"x": [0.5]}, index=["a named row"])
    cl.write_report(results | others, tmp_path / "new" / "all.html", title="<i>All")
    page = browse(tmp_path / "new" / "all.html")
    assert (pyplot.get_fignums(), page.locator("h1 i, h2 i, nav i").count()) == ([], 0)
    for section, (name, result) in zip(
        page.locator("section").all(), results.items(), strict=False
    ):
        text = section.inner_text()
        assert text.startswith(name)
        assert all(line in text for line in result.explanation.splitlines())
        assert section.locator("img").count() >= 1
    assert "a named row" in page.inner_text("body")
    assert "How to read the causal test" in page.inner_text("nav")


@pytest.mark.release
def test_ten_thousand_units_can_be_searched_and_sorted(tmp_path, browse):
    masks = torch.rand(60, 6, generator=torch.Generator().manual_seed(0)) < 0.4
    concepts = cl.Concepts.from_masks({f"c{i}": masks[:, i] for i in range(6)})
    activations = masks[:, torch.arange(10_000) % 6]
    found = cl.explain(activations, concepts, length=1, held_out=0, progress=False)
    table = pandas.DataFrame({"name": [f"n{i}" for i in range(100)], "loss": range(0, -100, -1)})
    cl.write_report([found, table], tmp_path / "units.html")
    units, rows = browse(tmp_path / "units.html").locator(".long").all()
    assert units.locator("output").inner_text() == "10000 of 10000 units"
    units.locator("input").fill("999 c3")
    for _ in range(2):
        units.locator("th button").first.click()
    shown = units.locator("tbody tr:not([hidden]) td:first-child").all_inner_texts()
    assert shown == [str(n) for n in range(9999, 0, -1) if "999" in str(n) and n % 6 == 3]
    rows.locator("th button").last.click()
    assert rows.locator("td:first-child").all_inner_texts()[:2] == ["n99", "n98"]


def test_mistakes_leave_an_earlier_page_alone(tmp_path):
    file, result = tmp_path / "report.html", released.result("Subnetwork")
    cl.write_report(result, file)
    before = file.read_bytes()
    for results, options, message in [
        ([], {}, "is empty"),
        ([result, "results/mask"], {}, r"'2\. str' is a str, not a result"),
        ([result], {"samples": ["a"]}, "samples is for the Explanations"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            cl.write_report(results, file, **options)
    with pytest.raises(IsADirectoryError, match="Name a file"):
        cl.write_report(result, tmp_path)
    assert file.read_bytes() == before
