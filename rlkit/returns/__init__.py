"""Returns and advantages as pure functions over `[*batch, time, ..., 1]` tensors."""

from rlkit.returns.functional import gae, td0_return, td1_return, td_lambda_return, vtrace

__all__ = ["gae", "td0_return", "td1_return", "td_lambda_return", "vtrace"]
