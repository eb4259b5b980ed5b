"""Signs that a table was read wrongly from its file, each named with its cause and its fix."""

from typing import Any

import pandas

from compolens.core.names import brief

_MANY, _MOSTLY = 16, 0.8
_PLACEHOLDERS = {"?", "??", "-", "--", "n/a", "#n/a", "nan", "null", "missing"}
_TOTALS = r"(?i)\s*((grand |sub)?totals?|sum)\s*:?\s*"
_UNNAMED = r"Unnamed: \d+"


def require_well_read(table: pandas.DataFrame, name: str) -> None:
    """Refuse another separator, a title above the header, and a header or total among the rows."""
    headers = table.columns.astype(str)
    if len(headers) == 1 and (marks := [s for s in ";\t|," if s in headers[0]]):
        raise ValueError(
            f"{name} has the single column {headers[0][:60]!r}. Read it with sep={marks[0]!r}."
        )
    if unnamed := headers[headers.str.fullmatch(_UNNAMED)].tolist():
        raise ValueError(
            f"{name} has the columns {brief(unnamed)}, which have no header. For a title above the "
            "header, read it with skiprows=. For a saved index, read it with index_col=0."
        )
    if (
        len(headers) == 1
        and isinstance(table.index, pandas.MultiIndex)
        and not any(table.index.names)
    ):
        raise ValueError(
            f"{name} has the single column {headers[0][:60]!r}, and the rest is in its index. For "
            "a title above the header, read it with skiprows=."
        )
    if len(table) < 3:
        return
    last = table.tail(1).astype(object).iloc[0].dropna().astype(str)
    for key, word in last[last.str.fullmatch(_TOTALS)].items():
        if (table[key] == word).sum() == 1:
            raise ValueError(
                f"The last row of {name} has {word!r} in column {key!r}, so it is a total and not "
                "an example. Remove it, as with table.iloc[:-1]."
            )
    if len(headers) > 1 and table.dtypes.map(lambda dtype: dtype.kind in "OU").all():
        again = table[table.iloc[:, 0].isin(headers[:1])].astype(str)
        if len(again := again[(again == headers.to_numpy()).all(axis=1)]):
            raise ValueError(f"Row {again.index[0]} of {name} repeats the header. Remove it.")


def require_not_numbers(distinct: Any, key: Any) -> None:
    """Refuse the distinct values of a text column if they are numbers that were read as text."""
    text = pandas.Series(distinct, dtype=object).astype(str).str.strip().drop_duplicates()
    plain = pandas.to_numeric(text, errors="coerce").notna()
    commas = ~plain & text.str.fullmatch(r"[-+]?[\d.]*,\d+([eE][-+]?\d+)?|[-+]?[\d,]+\.\d+")
    with_unit = ~plain & ~commas & text.str.fullmatch(r"[$€£]\s?[-\d.,]+|[-\d.,]+\s?[%$€£]")
    units = text.str.extract(r"^-?[\d.]+ ?([^\W\d]{1,4})$")[0]
    with_unit |= units.notna() & (units.nunique() == 1)
    numeric, odd = plain | commas | with_unit, text[~(plain | commas | with_unit)]
    if numeric.sum() > _MANY and numeric.mean() >= _MOSTLY:
        if commas.any():
            cause = f"it has commas, as in {text[commas].iloc[0]!r}. "
            cause += "Read it with decimal=',' or thousands=','"
        elif with_unit.any():
            cause = f"it has signs or units, as in {text[with_unit].iloc[0]!r}. Strip them"
        elif len(odd):
            cause = f"it also holds {brief(odd, 3)}. Remove such rows, or read it with na_values="
        elif text.str.fullmatch(r"[-+]?\d+").all():
            return  # numbered classes
        else:
            cause = "its type is text. Convert it with pandas.to_numeric"
        raise ValueError(
            f"The column {key!r} holds numbers as text, which would be {len(text):,} categories: "
            f"{cause}. If they are categories, name it in categorical=."
        )
    placeholders = _PLACEHOLDERS - {"-"} if (text == "+").any() else _PLACEHOLDERS
    if len(marks := odd[odd.str.lower().isin(placeholders)]):
        raise ValueError(
            f"The column {key!r} has {brief(marks)}. If it marks a missing value, read the table "
            "with na_values=. If it is a level, make the column a pandas category."
        )
    alike = text.str.normalize("NFKC").str.casefold().str.split().str.join(" ").str.rstrip(".")
    if len(twins := text[alike.duplicated(keep=False)]) > 1:
        raise ValueError(
            f"The column {key!r} has {brief(twins)}, which differ only in letter case, spaces, "
            "encoding or a full stop. Merge them. To keep both, make it a pandas category."
        )
