import sys

from anybit.cli import main

sys.exit(main())
