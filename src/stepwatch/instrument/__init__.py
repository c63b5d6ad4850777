"""Every patch of other people's code, with a module or folder for each library."""
