"""SGLang 1.0's flags and routes."""

import asyncio
import base64
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import numpy as np

from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers.api import (
    KEEP_ALIVE_SECONDS,
    ServerApi,
    ServerChecksums,
    ServerVersions,
    command_line_flags,
    release_of,
    routed_positions,
)
from freewheel.engines.servers.http import ServerError
from freewheel.errors import RunError
from freewheel.model.folder import read_config
from freewheel.records import BroadcastInit

CONTEXT_MARGIN = 8
"""SGLang refuses a prompt that comes within a few tokens of its context length."""
PINNED_TORCH = "2.15"
"""What the tested release requires. No route reports it."""
ASK_AGAIN_SECONDS = 1.0
ROUTES_ADVICE = "On Blackwell GPUs, add --moe-runner-backend flashinfer_trtllm_routed to its flags. "
"""Its default kernel there chooses the experts out of sight of the code that records them."""


class Sglang(ServerApi):
    """Drives an unpatched SGLang through its native routes, which take and return token ids."""

    title = "SGLang"
    tested_release = "1.0"
    _group: str | None = None

    def arguments(self, host: str, port: int) -> list[str]:
        requirements = self.requirements
        settings = requirements.settings
        # It takes a share of the memory that is free as it starts, not of the device.
        free_share = max(0.01, 1 - requirements.neighbours_share)
        memory_fraction = min(0.9, requirements.memory_share / free_share)
        values: dict[str, object] = {
            "--model-path": requirements.model,
            "--host": host,
            "--port": port,
            "--dtype": requirements.dtype,
            "--random-seed": requirements.seed % 2**31,
            "--context-length": requirements.max_episode_tokens + CONTEXT_MARGIN,
            "--max-running-requests": settings.max_running,
            "--chunked-prefill-size": settings.prefill_tokens,
            "--tp-size": settings.tensor_parallel,
            "--mem-fraction-static": round(memory_fraction, 3),
            "--sampling-defaults": "openai",
            "--log-level": "warning",
        }
        if requirements.on_cpu:
            values["--device"] = "cpu"
        if requirements.lora:
            values |= {"--max-lora-rank": requirements.lora.rank, "--lora-target-modules": "all"}
        frees_memory = requirements.sleeps and not requirements.on_cpu
        switches = {
            "--enable-priority-scheduling": True,
            "--schedule-low-priority-values-first": True,
            "--disable-decode-cuda-graph": not settings.cuda_graphs,
            "--disable-prefill-cuda-graph": not settings.cuda_graphs,
            "--enable-lora": requirements.lora,
            "--enable-return-routed-experts": requirements.experts,
            "--enable-memory-saver": frees_memory,
            "--enable-weights-cpu-backup": frees_memory,
        }
        return ["serve", *command_line_flags(values, switches)]

    def environment(self) -> dict[str, str]:
        return {
            "SGLANG_ADMIN_API_KEY": self.http.api_key,  # without one it refuses to pause or load weights
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # for the margin, which no token ever uses
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
            "SGLANG_TIMEOUT_KEEP_ALIVE": KEEP_ALIVE_SECONDS,
            # It would refuse GPUs of which other workers hold unequal shares. It sizes itself by the fullest.
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
        }

    async def missing_flags(self) -> list[str]:
        requirements = self.requirements
        info = await self.http.get("/server_info")
        self.ranks = info["tp_size"]
        self._takes_priorities = (
            info["enable_priority_scheduling"] and info["schedule_low_priority_values_first"]
        )
        missing = []
        if not info["admin_api_key"]:
            missing.append("--admin-api-key (name that key's variable in api_key_env)")
        if info["max_req_input_len"] < requirements.max_episode_tokens - 1:
            context = requirements.max_episode_tokens + CONTEXT_MARGIN
            cache = info["max_total_num_tokens"]
            if cache < context:
                missing.append(f"more memory (its KV cache holds {cache} of an episode's {context} tokens)")
            else:
                missing.append(f"--context-length {context}")
        if info["max_queued_requests"] is not None:  # it would answer the rest with errors
            missing.append("no --max-queued-requests")
        if requirements.broadcast:  # a process takes its place in the group from its tensor-parallel rank
            missing += [f"--{axis}-size 1" for axis in ("dp", "pp") if info[f"{axis}_size"] > 1]
        if requirements.experts and not info["enable_return_routed_experts"]:
            missing.append("--enable-return-routed-experts")
        if requirements.lora:
            if not info["enable_lora"]:
                missing.append("--enable-lora")
            if (info["max_lora_rank"] or 0) < requirements.lora.rank:
                missing.append(f"--max-lora-rank {requirements.lora.rank}")
        return missing

    async def versions(self) -> ServerVersions:
        info = await self.http.get("/server_info")
        is_tested = release_of(info["version"]) == self.tested_release
        return ServerVersions(info["version"], PINNED_TORCH if is_tested else None)

    async def progress(self) -> object:
        while True:
            try:
                await self.http.get("/health_generate")  # it answers once its scheduler has put something out
                return time.monotonic()
            except ServerError as error:
                # It gives up after 20 s, which a long prefill can take. The caller's time-out decides.
                if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                    raise
            await asyncio.sleep(ASK_AGAIN_SECONDS)

    async def sample(self, request_id: str, request: Request) -> tuple[Completion, set[str]]:
        experts = self.requirements.experts if request.routes_from is not None else None
        parameters = {
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_k": request.top_k or -1,
            "top_p": request.top_p,
            "stop_token_ids": sorted(request.stop_tokens),
        }
        options: dict[str, Any] = {}
        if experts:
            options |= {"return_routed_experts": True, "routed_experts_start_len": request.routes_from}
        wants_supports = self.requirements.supports and request.top_k is not None
        if wants_supports:
            options |= {"return_sampling_mask": True}
        meta = await self._generate(request_id, request.prompt, parameters, request.priority, options)
        if meta["finish_reason"].get("matched") == "NaN happened":  # it puts a stop token in that place
            raise RunError("Its logits are not numbers.")
        completion = Completion(finish=meta["finish_reason"]["type"])
        # Not `output_ids`, from which a stop token may have been trimmed.
        sampled = meta.get("output_token_logprobs")
        if not sampled:
            return completion, set()
        completion.tokens = [token for _, token, _ in sampled]
        completion.logprobs = [_number(logprob) for logprob, _, _ in sampled]
        completion.prefilled = len(request.prompt) - meta.get("cached_tokens", 0)
        if wants_supports:
            completion.logprobs = list(map(_number, meta["output_token_sampling_logprobs"]))
            completion.supports = meta["output_token_sampling_mask"]
        if experts and meta.get("routed_experts"):
            chosen = np.frombuffer(base64.b64decode(meta["routed_experts"]), dtype=np.int32)
            chosen_TLK = chosen.reshape(-1, experts.layers, experts.per_token)
            positions = routed_positions(request, len(sampled))
            completion.routes = experts.as_routes(chosen_TLK, positions, ROUTES_ADVICE)
        return completion, {meta["weight_version"]}

    async def logprob(
        self, request_id: str, prompt: Sequence[int], token: int, temperature: float
    ) -> float | None:
        # The log-probabilities of a prompt's own tokens would ignore the temperature.
        parameters = {"max_new_tokens": 1, "temperature": temperature}
        meta = await self._generate(request_id, prompt, parameters, -1, {"token_ids_logprob": [token]})
        listed = meta.get("output_token_ids_logprobs")
        return _number(listed[0][0][0]) if listed else None

    async def abort(self, request_id: str) -> None:
        await self.http.post("/abort_request", {"rid": request_id})

    async def abort_all(self) -> None:
        await self.http.post("/abort_request", {"abort_all": True})

    async def pause(self) -> None:
        await self.http.post("/pause_generation", {"mode": "abort"})
        await self.http.post("/flush_cache", timeout=self.requirements.settings.timeout)

    async def resume(self) -> None:
        await self.http.post("/continue_generation", {})

    async def load_folder(self, folder: str) -> None:
        await self.http.post("/update_weights_from_disk", {"model_path": folder})

    async def load_adapter(self, name: str, folder: str) -> None:
        await self.http.post("/load_lora_adapter", {"lora_name": name, "lora_path": folder})

    async def unload_adapter(self, name: str) -> None:
        await self.http.post("/unload_lora_adapter", {"lora_name": name})

    async def join_broadcast(self, broadcast_init: BroadcastInit) -> None:
        with suppress(ServerError):  # a broadcast that broke off leaves its session open
            await self.http.post("/end_weight_update", {})
        if self._group:
            await self.http.post("/destroy_weights_update_group", {"group_name": self._group})
        body = {
            "master_address": broadcast_init.address[0],
            "master_port": broadcast_init.address[1],
            "rank_offset": 1,
            "world_size": broadcast_init.size,
            "group_name": broadcast_init.name,
            "backend": broadcast_init.backend,
        }
        await self.http.post("/init_weights_update_group", body)
        self._group = broadcast_init.name

    async def receive_broadcast(self, broadcast_init: BroadcastInit) -> None:
        await self.http.post("/begin_weight_update", {})
        for bucket in broadcast_init.buckets:
            names, shapes = zip(*bucket, strict=True)
            body = {"names": names, "shapes": shapes, "dtypes": [broadcast_init.dtype] * len(names)}
            options = {
                "group_name": broadcast_init.name,
                "load_format": "flattened_bucket",
                "flush_cache": False,
            }
            await self.http.post("/update_weights_from_distributed", body | options)
        await self.http.post("/end_weight_update", {})

    async def checksums(self) -> ServerChecksums:
        reply = await self.http.post("/weights_checker", {"action": "checksum", "selector": "target"})
        return {str(number): rank["checksums"] for number, rank in enumerate(reply["ranks"])}

    async def rounds_weights(self) -> bool:
        info = await self.http.get("/server_info")
        is_fp16 = info["dtype"] in ("half", "float16")
        if info["dtype"] == "auto":  # which is fp16 even for a model in fp32
            config = read_config(self.requirements.model)
            is_fp16 = config.get("dtype", config.get("torch_dtype")) != "bfloat16"
        return bool(info["quantization"]) or is_fp16

    async def set_version(self, version: str) -> None:
        await self.http.post("/update_weight_version", {"new_version": version, "abort_all_requests": False})

    async def version(self) -> str:
        info = await self.http.get("/model_info")
        return str(info["weight_version"])

    async def sleep(self) -> None:
        await self.pause()
        await self.http.post("/release_memory_occupation", {})

    async def wake(self) -> None:
        await self.http.post("/resume_memory_occupation", {})
        await self.resume()

    async def _generate(
        self,
        request_id: str,
        prompt: Sequence[int],
        parameters: dict[str, Any],
        priority: int,
        options: dict[str, Any],
    ) -> Any:
        body = {
            "rid": request_id,
            "input_ids": list(prompt),
            # It reads `ignore_eos` as "ignore every stop token", so the model's own stay among them.
            "sampling_params": parameters | {"ignore_eos": not parameters.get("stop_token_ids")},
            "return_logprob": True,
        }
        if self.adapter:
            body["lora_path"] = self.adapter
        if self._takes_priorities:
            body["priority"] = priority
        reply = await self.http.post("/generate", body | options)
        return reply["meta_info"]


def _number(logprob: float | None) -> float:
    """It writes NaN and minus infinity as null."""
    return math.nan if logprob is None else logprob


API = Sglang
