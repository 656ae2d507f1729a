"""The two kinds of input: a folder, with the question about its files, and a batch file."""
