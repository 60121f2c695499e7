"""Tables: logs as people keep them. Only `loading` and `options` can be imported without Polars."""
