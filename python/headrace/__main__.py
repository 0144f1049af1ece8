import sys

from headrace._cli.main import main

sys.exit(main())
