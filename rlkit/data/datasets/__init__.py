"""Datasets: reading, writing, drawing from and auditing them."""
