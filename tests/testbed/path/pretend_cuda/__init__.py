"""The test bed's side within a job. Its functions return at once: all that waits is in the library, without a frame."""

from pretend_cuda import imports


def install():
    """It imports nothing of the job's. The device is switched on when the job makes its default group."""
    imports.after("torch.distributed.distributed_c10d", _offer_nccl)


def work(seconds):
    """Queues a kernel that keeps the card and its memory busy. That of torch.cuda._sleep() leaves memory idle."""
    from pretend_cuda import device

    device.switched_on().occupy(seconds, 60)


def _offer_nccl(c10d):
    from pretend_cuda import groups

    groups.make_nccl_the_default(c10d)
