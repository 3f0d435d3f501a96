"""The same command line as `advjury`: try `python train.py --help`."""

from advjury.cli import main

if __name__ == "__main__":
    main()
