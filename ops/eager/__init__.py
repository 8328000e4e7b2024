"""Reference operators: the plainest code that gives the right answer."""
