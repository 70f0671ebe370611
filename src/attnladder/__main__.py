"""`python -m attnladder`"""

from attnladder.cli import main

if __name__ == "__main__":
    main()
