"""vLLM 0.32's flags and routes."""

import base64
import io
import re
import shlex
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers.api import ServerApi
from freewheel.engines.servers.http import ServerError
from freewheel.engines.servers.untying import untied
from freewheel.records import BroadcastInit

GENERATE = "/inference/v1/generate"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
TOKEN_COUNTERS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\S* (\S+)$", re.MULTILINE)
UNTIE = {
    "--hf-overrides": '{"tie_word_embeddings": false}',
    "--model-loader-extra-config": '{"enable_weights_track": false}',  # the head comes once it is up
}
DEV_MODE = "VLLM_SERVER_DEV_MODE=1 in its environment"


class Vllm(ServerApi):
    title = "vLLM"
    _is_untied = False

    def arguments(self, host: str, port: int) -> list[str]:
        requirements, settings = self.requirements, self.requirements.settings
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
            values["--max-lora-rank"] = next(
                (each for each in LORA_RANKS if each >= requirements.lora.rank), 512
            )
        if requirements.broadcast:
            values["--weight-transfer-config"] = '{"backend": "nccl"}'
        if requirements.on_cpu and requirements.is_tied and not requirements.lora:
            values |= UNTIE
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
        flags = [str(word) for pair in values.items() for word in pair]
        return ["serve", str(requirements.model), *flags, *filter(switches.get, switches)]

    def environment(self) -> dict[str, str]:
        return {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if self.requirements.lora else "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }

    async def missing_flags(self) -> list[str]:
        if not await self._has_route("/is_paused"):
            return [DEV_MODE]
        info, requirements = await self.http.get("/server_info", config_format="json"), self.requirements
        config = info["vllm_config"]
        model, lora = config["model_config"], config["lora_config"]
        self.ranks = (await self.http.get("/get_world_size"))["world_size"]
        self._takes_priorities = config["scheduler_config"]["policy"] == "priority"
        self._is_untied = (
            requirements.is_tied and (model["hf_overrides"] or {}).get("tie_word_embeddings") is False
        )
        keeps_old_head = (
            requirements.is_tied and config["device_config"]["device"] == "cpu" and not requirements.lora
        )
        wanted = {
            shlex.join(word for pair in UNTIE.items() for word in pair): keeps_old_head
            and not self._is_untied,
            "--enable-scale-out": not await self._has_route(GENERATE),
            "--logprobs-mode processed_logprobs": model["logprobs_mode"] != "processed_logprobs",
            f"--max-model-len {requirements.max_episode_tokens}": model["max_model_len"]
            < requirements.max_episode_tokens,
            "--return-sampling-mask": requirements.supports and not model["return_sampling_mask"],
            "--enable-return-routed-experts": requirements.experts
            and not config["aux_output_config"]["enable_return_routed_experts"],
            """--weight-transfer-config '{"backend": "nccl"}'""": requirements.broadcast
            and (config["weight_transfer_config"] or {}).get("backend") != "nccl",
        }
        if requirements.lora:
            wanted |= {
                "--enable-lora": not lora,
                f"--max-lora-rank {requirements.lora.rank}": lora
                and lora["max_lora_rank"] < requirements.lora.rank,
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment": not await self._has_route(
                    "/v1/load_lora_adapter"
                ),
            }
        return [*filter(wanted.get, wanted)]

    async def begin(self) -> None:
        if self._is_untied:
            await self.load_folder(str(self.requirements.model))
        await self.resume()

    async def progress(self) -> object:
        await self.http.get("/health")
        return TOKEN_COUNTERS.findall(await self.http.get("/metrics"))

    async def sample(self, id: str, request: Request) -> tuple[Completion, set[str]]:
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
        answer = await self._generate(id, request.prompt, parameters, request.priority)
        (choice,), usage = answer["choices"], answer["usage"]
        tokens = choice["token_ids"] or []
        completion = Completion(finish=choice["finish_reason"])
        if not tokens:
            return completion, set()
        completion.tokens = tokens
        completion.logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        completion.prefilled = len(request.prompt) - cached
        completion.supports = choice["sampling_mask"] or []
        if experts and choice["routed_experts"]:
            file = io.BytesIO(base64.b64decode(choice["routed_experts"]))
            completion.routes = experts.as_routes(np.load(file, allow_pickle=False))
        return completion, {span["version"] for span in choice["weight_versions"] or ()}

    async def logprob(self, id: str, prompt: Sequence[int], token: int, temperature: float) -> float | None:
        # `prompt_logprobs` would ignore the temperature. The answer lists the sampled token first and is cut
        # to the length of this list, so it takes a second id to keep the first one in.
        ids = [token, int(not token)]
        parameters = {"max_tokens": 1, "temperature": temperature, "logprobs": 2, "logprob_token_ids": ids}
        (choice,) = (await self._generate(id, prompt, parameters, priority=-1))["choices"]
        if not choice["token_ids"]:
            return None
        listed = choice["logprobs"]["content"][0]["top_logprobs"]
        return float(next(each["logprob"] for each in listed if each["token_id"] == token))

    async def abort(self, id: str) -> None:
        # Without the prefix it reports success and does nothing.
        await self.http.post("/abort_requests", {"request_ids": [f"generate-tokens-{id}"]})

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

    async def join(self, broadcast_init: BroadcastInit) -> None:
        with suppress(ServerError):  # a broadcast that broke off leaves its session open
            await self.http.post("/finish_weight_update", {})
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

    async def receive(self, broadcast_init: BroadcastInit) -> None:
        await self.http.post("/start_weight_update")
        for bucket in broadcast_init.buckets:
            names, shapes = zip(*bucket, strict=True)
            info = {"names": names, "shapes": shapes, "dtype_names": [broadcast_init.dtype] * len(names)}
            await self.http.post("/update_weights", {"update_info": info})
        await self.http.post("/finish_weight_update", {})

    async def set_version(self, version: str) -> None:
        await self.http.post("/update_weight_version", {"new_version": version})

    async def version(self) -> str:
        return str((await self.http.get("/weight_info"))["weight_version"])

    async def sleep(self) -> None:
        await self.http.post("/sleep", level=1)

    async def wake(self) -> None:
        await self.http.post("/wake_up")

    async def _generate(
        self, id: str, prompt: Sequence[int], parameters: dict[str, Any], priority: int
    ) -> Any:
        body = {
            "request_id": id,
            "token_ids": list(prompt),
            # Only the request's own stop tokens end it.
            "sampling_params": parameters | {"ignore_eos": True, "detokenize": False},
            "model": self.adapter,
            "priority": priority if self._takes_priorities else 0,
        }
        return await self.http.post(GENERATE, body)

    async def _has_route(self, path: str) -> bool:
        try:
            await self.http.get(path)
        except ServerError as error:
            if error.status not in (404, 405):
                raise
            return error.status == 405
        return True
