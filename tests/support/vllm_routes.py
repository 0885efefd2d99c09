"""vLLM's own routes, request models and reply writer, over a scripted engine. Run it with vLLM's Python.

It covers what a CPU build refuses to start with: a broadcast, routed experts and supports. Its argument is
the number of a listening socket. `/calls` lists what reached the engine, as vLLM's own types have read it.
"""

import socket
import sys
from dataclasses import asdict

import numpy as np
import uvicorn
from fastapi import FastAPI
from vllm.distributed.weight_transfer.nccl_engine import (
    NCCLWeightTransferInitInfo,
    NCCLWeightTransferUpdateInfo,
)
from vllm.entrypoints.rl.online.api_router import router
from vllm.entrypoints.scale_out.token_in_token_out import serving
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput, SamplingMask, WeightVersionSpan

app = FastAPI()
app.include_router(router)
calls = []


class Engine:
    """Reads each payload as a worker would."""

    async def shutdown_weight_transfer_engine(self):
        calls.append(["shutdown", None])

    async def init_weight_transfer_engine(self, request):
        info = NCCLWeightTransferInitInfo(**request.init_info)
        calls.append(["init", asdict(info) | {"id": list(info.nccl_unique_id_bytes)}])

    async def start_weight_update(self):
        calls.append(["start", None])

    async def update_weights(self, request):
        calls.append(["update", asdict(NCCLWeightTransferUpdateInfo(**request.update_info))])

    async def finish_weight_update(self, weight_version):
        calls.append(["finish", weight_version])


class Writer(serving.ServingTokens):
    """Only writes replies, so it needs no engine."""

    enable_prompt_tokens_details = True
    enable_log_outputs = False

    def __init__(self):
        pass


@app.get("/calls")
def take_calls():
    taken = calls.copy()
    calls.clear()
    return taken


@app.post("/inference/v1/generate")
async def generate(request: GenerateRequest):
    """It is aborted after two tokens. Layer 0 is dense, and layer 1 picks a token's position and 0."""
    parameters = request.sampling_params
    positions = range(parameters.routed_experts_prompt_start, len(request.token_ids) + 1)
    completion = CompletionOutput(
        index=0,
        text="",
        token_ids=[8, 9],
        cumulative_logprob=None,
        logprobs=[{8: Logprob(-0.5, 1)}, {9: Logprob(-0.25, 2)}],
        routed_experts=np.array([[[0, 0], [position, 0]] for position in positions], np.uint8),
        sampling_mask=SamplingMask([list(range(token, token + parameters.top_k)) for token in (8, 9)]),
        finish_reason="abort",
        weight_versions=[WeightVersionSpan("0", 0, 2)],
    )

    async def outputs():
        yield RequestOutput("id", None, request.token_ids, None, [completion], True, num_cached_tokens=1)

    metadata = serving.RequestResponseMetadata(request_id="id")
    reply = await Writer().serve_tokens_full_generator(request, outputs(), "id", "model", metadata)
    return reply.model_dump()


if __name__ == "__main__":
    app.state.engine_client = Engine()
    uvicorn.Server(uvicorn.Config(app)).run([socket.socket(fileno=int(sys.argv[1]))])
