"""One reader for each kind of file. Each takes constant memory, and can go on from a mark."""
