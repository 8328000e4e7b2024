"""The ways to reach a row: in a copy made for seeking, in a stream, in token files, or in the prepared cache."""
