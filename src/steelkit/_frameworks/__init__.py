"""The array libraries: a file or folder for each, with its arrays and its transforms."""
