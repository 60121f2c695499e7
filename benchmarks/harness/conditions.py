"""What the command line chose for all cases, and the clock that times them."""

import time

import torch

device = torch.device("cpu")
tiny = False
_left_out = 0.0


def sized(full, small):
    """A size: the small one if the cases are only checked, not timed."""
    return small if tiny else full


def now():
    """The time, once the device has done all its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - _left_out


def count_only(seconds, since):
    """Set the clock back, so that only `seconds` have passed `since` an earlier reading."""
    global _left_out
    _left_out += now() - since - seconds
