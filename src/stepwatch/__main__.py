import os
import sys

if __name__ == "__main__":
    # `-m` puts the user's folder first, where their modules could shadow those that we need.
    if sys.path[0] == os.getcwd():
        del sys.path[0]

    from stepwatch.cli.main import main

    main()
