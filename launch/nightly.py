"""The same as `dist-iova nightly`:  python launch/nightly.py JOB.yaml [--fresh]"""

import sys

from dist_iova.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "nightly")
    main()
