from tiered._cli.main import main

raise SystemExit(main())
