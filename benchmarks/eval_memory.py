"""The memory of `freewheel eval` as it plays many tiny episodes, against a stand-in server.

The environment runs in the command's own process, so that one process holds all that could grow.
"""

import argparse
import asyncio
import json
import re
import resource
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psutil
from measure import print_header, print_row

ENV = """
import freewheel as fw


class Parity(fw.Env):
    @classmethod
    def tasks(cls, split, options):
        return [{"id": f"{split}-{n}", "n": n, "kind": n % 10} for n in range(options["tasks"])]

    async def reset(self, task):
        return f"Is {task['n']} even?"

    async def reward(self, episode):
        return float((episode.final_text == "yes") == (episode.task["n"] % 2 == 0))
"""
RECIPE = """
model.name = "tiny"
tools.workers = 0
source = [{{env = "parity.py:Parity", options.tasks = {tasks}}}]
eval = [{{by = ["kind"], samples = {samples}}}]
"""
MODELS = {"data": [{"id": "stand-in", "owned_by": "vllm"}]}
COMPLETION = {
    "prompt_token_ids": list(range(20)),
    "choices": [{"message": {"content": "yes"}, "token_ids": [7, 2]}],
}


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Just enough HTTP for one client, so that the server costs next to nothing."""
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", head)
            await reader.readexactly(int(length[1]) if length else 0)
            body = json.dumps(MODELS if head.startswith(b"GET") else COMPLETION).encode()
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


async def measure(folder: Path, episodes: int) -> None:
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        command = ["-m", "freewheel", "eval", "recipe.toml", "--url", url, "--out", "out", "--json"]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, *command, cwd=folder, stdout=pipe, stderr=pipe
        )
        assert process.stderr is not None
        print_header("Episodes played", "Resident memory (MB)")
        line = b""
        async for line in process.stderr:
            progress = re.match(rb"val (\d+)/", line)
            if progress and int(progress[1]) % max(1, episodes // 10) == 0:
                print_row(int(progress[1]), f"{psutil.Process(process.pid).memory_info().rss / 1e6:.0f}")
        output, _ = await process.communicate()
    if process.returncode:
        raise SystemExit(line.decode())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print_row("Peak, with scoring", f"{usage.ru_maxrss * 1024 / 1e6:.0f}")
    scores = json.loads(output)["val"]
    print(
        f"\n{scores['episodes']} episodes scored {scores['reward']:.3f}, and {scores['failed']} failed. "
        f"They took {usage.ru_utime + usage.ru_stime:.0f} s of CPU time, "
        f"and {(folder / 'out' / 'episodes.db').stat().st_size / 1e6:.0f} MB of disk."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "parity.py").write_text(ENV)
        (folder / "recipe.toml").write_text(RECIPE.format(tasks=arguments.tasks, samples=arguments.samples))
        asyncio.run(measure(folder, arguments.tasks * arguments.samples))


if __name__ == "__main__":
    main()
