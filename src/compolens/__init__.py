"""Does a neural network solve its task by composing parts?"""

import lazy_loader

from compolens.core.version import __version__  # noqa: F401

# lazy_loader cannot import a module that lies inside a subpackage, so these load at once.
from compolens.run.scores import accuracy, losses, metrics  # noqa: F401
from compolens.syntax import features  # noqa: F401

# The public names are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
