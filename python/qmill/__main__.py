import sys

from qmill._cli import main

sys.exit(main())
