from epifuse._cli import main

raise SystemExit(main())
