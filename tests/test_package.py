import inspect
import subprocess
import sys

import compolens as cl


def test_importing_loads_no_host_and_no_heavy_library():
    hosts = ["transformer_lens", "nnsight", "transformers"]
    heavy = [*hosts, "datasets", "matplotlib", "pandas", "numba", "scipy", "timm"]
    code = f"import sys, compolens; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_options_are_keyword_only():
    public = [getattr(cl, name) for name in cl.__all__]
    for owner in [item for item in public if not inspect.isroutine(item)]:
        names = getattr(owner, "__all__", [name for name in vars(owner) if name[0] != "_"])
        public += [getattr(owner, name) for name in names]
    for function in filter(inspect.isroutine, public):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.default is not parameter.empty:
                assert parameter.kind is parameter.KEYWORD_ONLY, function
