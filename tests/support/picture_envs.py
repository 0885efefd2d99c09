"""An environment and an agent that show pictures in a prompt, in tool results and in later turns."""

import base64
import io
import random

import openai
import PIL.Image

import freewheel as fw


def noise(seed):
    return PIL.Image.frombytes("RGB", (20, 12), random.Random(seed).randbytes(20 * 12 * 3))


def share_of_letters(text):
    return sum(map(str.isalpha, text)) / 8


class Album(fw.Env):
    """Answers every turn with a picture, since a random model never calls its tool."""

    @classmethod
    def tasks(cls, split, options):
        return [{"seed": f"{split} {number}"} for number in range(3)]

    def reset(self, task):
        self.seed = task["seed"]
        return [noise(self.seed), "Look."]

    @fw.tool
    def zoom(self):
        """Look closer."""
        return ["Closer:", noise(f"{self.seed} zoomed")]

    def respond(self, text):
        return ["More:", noise("the same for all")]

    def demonstrate(self, task):
        yield {"name": "zoom", "arguments": {}}
        yield "Fine"

    def reward(self, episode):
        return share_of_letters(episode.final_text)


def part(seed):
    file = io.BytesIO()
    noise(seed).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


async def agent(task, endpoint):
    """Goes on with a second picture, and then starts again with only that one."""
    first = {"role": "user", "content": [task["image"], {"type": "text", "text": "Look."}]}
    second = {"role": "user", "content": [part("from the agent")]}
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:

        async def say(*messages):
            response = await client.chat.completions.create(model=endpoint.model, messages=messages)
            return {"role": "assistant", "content": response.choices[0].message.content}

        answer = await say(first)
        await say(first, answer, second)
        last = await say(first | {"content": "Look."}, answer, second)
    return share_of_letters(last["content"])
