from compolens.stats.verdicts import crossed


def test_a_table_of_many_test_sets_has_them_as_its_rows():
    def table(tests):
        row = {"low": 0, "high": 1}
        cells = [(s, str(t), row | {"score": t / 10}) for s in ("a", "b") for t in range(tests)]
        return crossed("model", cells)

    assert list(table(2).columns) == ["model", "on 0", "on 1"]
    assert list(table(6).iloc[4]) == ["on 4", "0.40 [0.00, 1.00]", "0.40 [0.00, 1.00]"]
