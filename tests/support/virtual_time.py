"""An event loop whose clock jumps to the next timer, so that waits take no time."""

import asyncio
import selectors


class _SkippingSelector(selectors.DefaultSelector):
    """Adds to the clock the time that it was asked to wait."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: nothing is due"
        self.now += timeout
        return super().select(0)


def run_virtually(main):
    selector = _SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main)


def now():
    return asyncio.get_running_loop().time()
