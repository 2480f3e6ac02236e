"""`python -m steelkit`, for where the command is not on the path."""

from steelkit._cli import main

raise SystemExit(main())
