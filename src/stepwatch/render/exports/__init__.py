"""One file for each format of `stepwatch export`."""
