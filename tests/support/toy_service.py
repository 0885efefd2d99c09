import time
from concurrent.futures import Future

from freewheel.runtime.serving import Service


class Holder(Service):
    def hold(self):
        self.held = Future()
        return self.held

    def hand_back(self):
        self.held.set_result("handed back")

    def block_until(self, path):
        while not path.exists():
            time.sleep(0.01)

    def crash(self):
        raise ValueError("no such luck")
