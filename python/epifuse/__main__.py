from epifuse._cli import main

if __name__ == "__main__":  # the benchmark's processes import this too
    raise SystemExit(main())
