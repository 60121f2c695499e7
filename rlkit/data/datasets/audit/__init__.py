"""The checks behind `audit`. Each sees the data as a series of chunks, and never all of it."""
