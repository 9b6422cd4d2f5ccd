import sys

from gpt2b_cli import main

sys.exit(main())
