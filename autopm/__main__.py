from autopm.cli import main

raise SystemExit(main())
