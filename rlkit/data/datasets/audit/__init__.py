"""The checks behind `audit`. Each sees the data as a series of windows, and never all of it."""
