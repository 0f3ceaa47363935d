from lowtide.cli import main

raise SystemExit(main())
