"""stepwatch's own version, and the folder by which its frames are told from the script's."""

import os

__version__ = "0.1.0"

PACKAGE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
