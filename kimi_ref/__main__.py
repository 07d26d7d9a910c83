import sys

from kimi_ref.cli import main

sys.exit(main())
