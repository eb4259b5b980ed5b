"""The figure that plots are drawn in. Importing this imports matplotlib."""

from typing import Any

import matplotlib
import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    """Saves with TrueType fonts, since publishers refuse matplotlib's usual Type 3."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """As matplotlib's."""
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)
