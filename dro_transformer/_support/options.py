"""The earlier spelling of `Budget`, until its last caller is converted."""
# mypy: ignore-errors

import copy
import math
import time

from dro_transformer._support.budget import WORK_LIMIT, Budget, _Meter

Options = Budget
_init = Budget.__init__


def _old_init(self, *, options=None, work=None, deadline=None, **fields):
    if options is not None:
        names = "time_limit", "gap", "threads", "memory_limit", "device", "client", "progress"
        fields.update({name: getattr(options, name) for name in names})
    if deadline is not None:
        fields["started"] = time.monotonic() - (time.time() - deadline + fields["time_limit"])
    _init(self, **fields)
    self._meter.spent = work or 0.0


def _until(self, seconds):
    other = copy.copy(self)
    other.time_limit, other._meter = seconds, _Meter(math.inf, None, self.work)
    return other


def _deadline(self):
    return None if self.seconds_left == math.inf else time.time() + self.seconds_left


def Run(options=None, checkpoint=None, work=0.0):
    run = (options or Budget()).share().replace(checkpoint=checkpoint)
    run._meter = _Meter(WORK_LIMIT if run.time_limit is None else math.inf, None, work)
    return run


Budget.__init__ = _old_init
Budget.options = property(lambda self: self, lambda self, new: setattr(self, "client", new.client))
Budget.work = Budget.work.setter(lambda self, work: self.spend(work - self.work))
Budget.stage = lambda self, of_rest=1.0, of_limit=1.0: self.share(of_rest)
Budget.until = _until
Budget.deadline = property(_deadline)
