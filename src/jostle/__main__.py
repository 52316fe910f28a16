"""`python -m jostle` is the `jostle` command, for a source tree that has not been installed."""

import sys

from jostle.experiments.cli import main

sys.exit(main())
