"""`python -m overlap`, and so `torchrun -m overlap`."""

from overlap.cli import main

if __name__ == "__main__":
    main()
