from autopm.cli.main import main

raise SystemExit(main())
