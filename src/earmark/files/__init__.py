"""Reading the files that users write, and writing the files that other processes read."""
