"""Small envs with known answers, for testing envs, transforms and algorithms."""
