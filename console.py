"""The `upslope` command of an installed wheel."""

import sys
from pathlib import Path


def main() -> None:
    # What `python train.py` gets from Python itself. The tree's folders thus stay out of site-packages' top level.
    sys.path.insert(0, str(Path(__file__).parent))
    import train

    train.main()
