import pandas

from compolens.report.page import Section, Table, render


def test_text_stays_text(tmp_path, browse):
    text = "<img src=x onerror=alert(1)> & <b>bold</b>"
    table = Table.of(pandas.DataFrame({text: [text]}), text)
    file = tmp_path / "report.html"
    file.write_text(render(text, text, [Section(text, [text, table], text)]), encoding="utf-8")
    page = browse(file)
    assert page.locator("img, b").count() == 0
    assert page.inner_text("body").count(text) == 8
