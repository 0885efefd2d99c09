"""vLLM 0.32's flags and routes."""

import base64
import io
import re
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np

from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers.api import (
    KEEP_ALIVE_SECONDS,
    ServerApi,
    ServerChecksums,
    ServerVersions,
    command_line_flags,
    routed_positions,
)
from freewheel.engines.servers.http import ServerError
from freewheel.engines.servers.untying import untied
from freewheel.records import BroadcastInit

GENERATE_ROUTE = "/inference/v1/generate"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
TOKEN_COUNTERS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\S* (\S+)$", re.MULTILINE)
UNTIE_FLAGS = {
    "--hf-overrides": '{"tie_word_embeddings": false}',
    "--model-loader-extra-config": '{"enable_weights_track": false}',  # the head comes once it is up
}
EVERY_TOKEN = 2**31 - 1
"""A top-k that cuts nothing."""
DEV_MODE = "VLLM_SERVER_DEV_MODE=1 in its environment"


class Vllm(ServerApi):
    """Drives an unpatched vLLM through its token-level route, and those of its development mode."""

    title = "vLLM"
    tested_release = "0.32"
    _is_untied = False

    def arguments(self, host: str, port: int) -> list[str]:
        requirements = self.requirements
        settings = requirements.settings
        values: dict[str, object] = {
            "--host": host,
            "--port": port,
            "--dtype": requirements.dtype,
            "--seed": requirements.seed % 2**31,
            "--max-model-len": requirements.max_episode_tokens,
            "--max-num-seqs": settings.max_running,
            "--max-num-batched-tokens": max(settings.prefill_tokens, settings.max_running),
            "--tensor-parallel-size": settings.tensor_parallel,
            "--gpu-memory-utilization": requirements.memory_share,
            "--generation-config": "vllm",
            "--logprobs-mode": "processed_logprobs",
            "--scheduling-policy": "priority",
        }
        if settings.cache_gb or requirements.on_cpu:
            values["--kv-cache-memory-bytes"] = int((settings.cache_gb or 2.0) * 2**30)
        if requirements.lora:
            large_enough = [rank for rank in LORA_RANKS if rank >= requirements.lora.rank]
            values["--max-lora-rank"] = min(large_enough, default=LORA_RANKS[-1])
        if requirements.broadcast:
            values["--weight-transfer-config"] = '{"backend": "nccl"}'
        if requirements.on_cpu and requirements.is_tied and not requirements.lora:
            values |= UNTIE_FLAGS
        switches = {
            "--enable-scale-out": True,
            "--enable-prompt-tokens-details": True,
            "--disable-uvicorn-access-log": True,
            "--enforce-eager": requirements.on_cpu or not settings.cuda_graphs,
            "--enable-lora": requirements.lora,
            "--enable-return-routed-experts": requirements.experts,
            "--return-sampling-mask": requirements.supports,
            "--enable-sleep-mode": requirements.sleeps and not requirements.on_cpu,
        }
        return ["serve", str(requirements.model), *command_line_flags(values, switches)]

    def environment(self) -> dict[str, str]:
        return {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if self.requirements.lora else "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": KEEP_ALIVE_SECONDS,
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }

    async def missing_flags(self) -> list[str]:
        if not await self._has_route("/is_paused"):
            return [DEV_MODE]
        requirements = self.requirements
        info = await self.http.get("/server_info", config_format="json")
        config = info["vllm_config"]
        model = config["model_config"]
        lora = config["lora_config"]
        world = await self.http.get("/get_world_size")
        self.ranks = world["world_size"]
        self._takes_priorities = config["scheduler_config"]["policy"] == "priority"
        self._is_untied = (
            requirements.is_tied and (model["hf_overrides"] or {}).get("tie_word_embeddings") is False
        )
        keeps_old_head = (
            requirements.is_tied and config["device_config"]["device"] == "cpu" and not requirements.lora
        )
        missing = []
        if keeps_old_head and not self._is_untied:
            missing.append(shlex.join(command_line_flags(UNTIE_FLAGS, switches={})))
        if not await self._takes_tokens():
            missing.append("--enable-scale-out")
        if model["logprobs_mode"] != "processed_logprobs":
            missing.append("--logprobs-mode processed_logprobs")
        if model["max_model_len"] < requirements.max_episode_tokens:
            missing.append(f"--max-model-len {requirements.max_episode_tokens}")
        if requirements.supports != model["return_sampling_mask"]:  # with it, every request needs a top-k
            missing.append("--return-sampling-mask" if requirements.supports else "no --return-sampling-mask")
        for limit in ("reqs", "tokens"):  # it would answer the rest with errors
            if config["scheduler_config"][f"max_num_queued_{limit}"] is not None:
                missing.append(f"no --max-num-queued-{limit}")
        if requirements.experts and not config["aux_output_config"]["enable_return_routed_experts"]:
            missing.append("--enable-return-routed-experts")
        if requirements.broadcast and (config["weight_transfer_config"] or {}).get("backend") != "nccl":
            missing.append("""--weight-transfer-config '{"backend": "nccl"}'""")
        if requirements.lora:
            if not lora:
                missing.append("--enable-lora")
            elif lora["max_lora_rank"] < requirements.lora.rank:
                missing.append(f"--max-lora-rank {requirements.lora.rank}")
            if not await self._has_route("/v1/load_lora_adapter"):
                missing.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment")
        return missing

    async def versions(self) -> ServerVersions:
        server = await self.http.get("/version")
        info = await self.http.get("/server_info")
        return ServerVersions(server["version"], info["system_env"]["torch_version"])

    async def prepare(self) -> None:
        # A run pauses it only to load weights. Whether a broadcast is still open can be found out only by
        # provoking an error, and after one rank's error the other ranks' replies go to the wrong calls.
        state = await self.http.get("/is_paused")
        if state["is_paused"] and (self.requirements.broadcast or self.ranks > 1):
            raise ServerError(f"The server at {self.http.url} was left in a weight update. Restart it.")
        if self._is_untied:
            await self.load_folder(str(self.requirements.model))
        await self.resume()

    async def progress(self) -> object:
        await self.http.get("/health")
        return TOKEN_COUNTERS.findall(await self.http.get("/metrics"))

    async def sample(self, request_id: str, request: Request) -> tuple[Completion, set[str]]:
        experts = self.requirements.experts if request.routes_from is not None else None
        parameters = {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_k": request.top_k or 0,
            "top_p": request.top_p,
            "stop_token_ids": sorted(request.stop_tokens),
            "logprobs": 0,
            "routed_experts_prompt_start": request.routes_from or 0,
        }
        reply = await self._generate(request_id, request.prompt, parameters, request.priority)
        (choice,) = reply["choices"]
        tokens = choice["token_ids"] or []
        completion = Completion(finish=choice["finish_reason"])
        if not tokens:
            return completion, set()
        completion.tokens = tokens
        completion.logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        details = reply["usage"].get("prompt_tokens_details") or {}
        cached = details.get("cached_tokens") or 0
        completion.prefilled = len(request.prompt) - cached
        completion.supports = choice["sampling_mask"] or []
        if experts and choice["routed_experts"]:
            file = io.BytesIO(base64.b64decode(choice["routed_experts"]))
            chosen = np.load(file, allow_pickle=False)
            completion.routes = experts.as_routes(chosen, routed_positions(request, len(tokens)))
        return completion, {span["version"] for span in choice["weight_versions"] or ()}

    async def logprob(
        self, request_id: str, prompt: Sequence[int], token: int, temperature: float
    ) -> float | None:
        # `prompt_logprobs` would ignore the temperature. The answer lists the sampled token first and is cut
        # to the length of this list, so it takes a second token to keep the first one in.
        ids = [token, int(not token)]
        parameters = {"max_tokens": 1, "temperature": temperature, "logprobs": 2, "logprob_token_ids": ids}
        if self.requirements.supports:  # it then refuses a request that has no top-k
            parameters["top_k"] = EVERY_TOKEN
        reply = await self._generate(request_id, prompt, parameters, priority=-1)
        (choice,) = reply["choices"]
        if not choice["token_ids"]:
            return None
        listed = choice["logprobs"]["content"][0]["top_logprobs"]
        return float(next(entry["logprob"] for entry in listed if entry["token_id"] == token))

    async def abort(self, request_id: str) -> None:
        # Without the prefix it reports success and does nothing.
        await self.http.post("/abort_requests", {"request_ids": [f"generate-tokens-{request_id}"]})

    async def abort_all(self) -> None:
        await self.http.post("/abort_requests", {})

    async def pause(self) -> None:
        await self.http.post("/pause", mode="abort", clear_cache="true")

    async def resume(self) -> None:
        await self.http.post("/resume")

    async def load_folder(self, folder: str) -> None:
        with untied(Path(folder)) if self._is_untied else nullcontext(folder) as path:
            await self.http.post(
                "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
            )

    async def load_adapter(self, name: str, folder: str) -> None:
        await self.http.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder})

    async def unload_adapter(self, name: str) -> None:
        await self.http.post("/v1/unload_lora_adapter", {"lora_name": name})

    async def join_broadcast(self, broadcast_init: BroadcastInit) -> None:
        await self.http.post("/shutdown_weight_transfer_engine")
        info = {
            "nccl_unique_id_b64": base64.b64encode(broadcast_init.nccl_id).decode(),
            "rank_offset": 1,
            "world_size": broadcast_init.size,
            # It cuts a message where this many bytes are passed. Our buckets are cut already.
            "packed": True,
            "packed_buffer_size_bytes": 2**62,
            "packed_num_buffers": 1,
        }
        await self.http.post("/init_weight_transfer_engine", {"init_info": info})

    async def receive_broadcast(self, broadcast_init: BroadcastInit) -> None:
        await self.http.post("/start_weight_update")
        for bucket in broadcast_init.buckets:
            names, shapes = zip(*bucket, strict=True)
            info = {"names": names, "shapes": shapes, "dtype_names": [broadcast_init.dtype] * len(names)}
            await self.http.post("/update_weights", {"update_info": info})
        await self.http.post("/finish_weight_update", {})

    async def checksums(self) -> ServerChecksums:
        reply = await self.http.post("/weight_checker", {"action": "checksum"})
        by_rank: ServerChecksums = {}
        for key, checksum in reply["checksums"].items():
            rank, _, name = key.rpartition(":")
            by_rank.setdefault(rank, {})[name] = checksum
        return by_rank

    async def rounds_weights(self) -> bool:
        info = await self.http.get("/server_info", config_format="json")
        model = info["vllm_config"]["model_config"]
        return bool(model["quantization"]) or model["dtype"] == "torch.float16"

    async def set_version(self, version: str) -> None:
        await self.http.post("/update_weight_version", {"new_version": version})

    async def version(self) -> str:
        info = await self.http.get("/weight_info")
        return str(info["weight_version"])

    async def sleep(self) -> None:
        await self.http.post("/sleep", level=1)

    async def wake(self) -> None:
        await self.http.post("/wake_up")

    async def _generate(
        self, request_id: str, prompt: Sequence[int], parameters: dict[str, Any], priority: int
    ) -> Any:
        body = {
            "request_id": request_id,
            "token_ids": list(prompt),
            # Only the request's own stop tokens end it.
            "sampling_params": parameters | {"ignore_eos": True, "detokenize": False},
            "model": self.adapter,
            "priority": priority if self._takes_priorities else 0,
        }
        return await self.http.post(GENERATE_ROUTE, body)

    async def _takes_tokens(self) -> bool:
        """The route is there even when it is turned off. It then forbids a request before reading it."""
        try:
            await self.http.post(GENERATE_ROUTE, {})
        except ServerError as error:
            if error.status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                return False
            if error.status != HTTPStatus.BAD_REQUEST:
                raise
        return True

    async def _has_route(self, path: str) -> bool:
        try:
            await self.http.get(path)
        except ServerError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
                raise
            return error.status == HTTPStatus.METHOD_NOT_ALLOWED
        return True


API = Vllm
