import sys

from worldmodel.pipeline.cli import main

sys.exit(main())
