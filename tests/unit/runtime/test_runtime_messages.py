import random

import pytest

from freewheel.runtime.messages import Decoder, Reply, encode


@pytest.mark.parametrize("seed", range(5))
def test_messages_arrive_whole_however_the_stream_is_cut(seed):
    generator = random.Random(seed)
    messages = [Reply(number, generator.randbytes(generator.randrange(200))) for number in range(50)]
    stream = b"".join(map(encode, messages))
    decoder = Decoder()
    received = []
    while stream:
        size = generator.choice([1, 7, 8, 9, 500])
        received += decoder.feed(stream[:size])
        stream = stream[size:]
    assert received == messages
