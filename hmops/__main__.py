import sys

from hmops.cli import main

sys.exit(main())
