"""Speaks SGLang's routes over the embedded engine, on a CPU. Run it as `sglang serve` would be run.

It starts faster than SGLang, and needs no install. `test_sglang_quirks.py` holds it to the real one's ways.
"""

import argparse
import base64
import hashlib
import json
import math
import os
import threading
import time
import traceback
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.protocol import Request
from freewheel.model.policy import Policy
from freewheel.model.stored import stored_tensors

CACHE_TOKENS = 2**16
SWITCHES = "enable-lora enable-return-routed-experts enable-priority-scheduling".split()


def join_group(backend, init_method, world_size, rank, group_name):
    store = dist.PrefixStore(group_name, next(dist.rendezvous(init_method, rank, world_size))[0])
    make = dist.distributed_c10d._new_process_group_helper
    timeout = dist.default_pg_timeout
    group, _ = make(world_size, rank, [], backend, store, group_name=group_name, timeout=timeout)
    dist.distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(world_size)}
    return group


class StandIn:
    """Each public method is the route of that name."""

    def __init__(self, flags):
        self.flags = flags
        lora = LoraSettings(rank=flags.max_lora_rank) if flags.enable_lora else None
        self.policy = Policy(Path(flags.model_path), torch.device("cpu"), torch.float32, lora)
        self.engine = EmbeddedEngine(
            self.policy, EngineSettings(guess_tokens=0), CACHE_TOKENS, 0, torch.float32
        )
        self.condition = threading.Condition()
        self.version = "default"
        self.adapters = set()
        self.groups = {}
        self.aborted = set()
        self.is_paused = False
        self.is_asleep = False
        self.is_updating = False
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def work(self):
        while True:
            with self.condition:
                self.condition.wait_for(lambda: self.engine.busy)
                self.engine.step()
            time.sleep(0.001)  # or no request would get the lock

    def server_info(self):
        limit = {"max_req_input_len": self.flags.context_length - 6, "max_total_num_tokens": CACHE_TOKENS}
        fixed = {"dp_size": 1, "pp_size": 1, "max_queued_requests": None, "version": "1.0.1"}
        fixed |= {"dtype": "float32", "quantization": None}
        return vars(self.flags) | limit | fixed | {"schedule_low_priority_values_first": True}

    def model_info(self):
        return {"weight_version": self.version}

    def health(self):
        pass

    health_generate = health

    def generate(self, rid, input_ids, sampling_params, return_logprob, lora_path=None, priority=0, **extras):
        self.condition.wait_for(lambda: not self.is_paused)
        assert not self.is_asleep and (
            lora_path in self.adapters if self.flags.enable_lora else not lora_path
        )
        assert len(input_ids) <= self.flags.context_length - 6, "the input is too long"
        params = sampling_params
        assert len(input_ids) + params["max_new_tokens"] <= self.flags.context_length, (
            "the budget is too large"
        )
        assert 0 < params.get("top_k", -1) <= 4096 or not extras.get("return_sampling_mask")
        if rid in self.aborted:  # it remembers an abort that came first
            return {"meta_info": {"finish_reason": {"type": "abort"}, "output_token_logprobs": []}}
        answer = Future()
        stops = {*params.get("stop_token_ids", ()), *np.atleast_1d(self.policy.model.config.eos_token_id)}
        first_routed = extras["routed_experts_start_len"] if extras.get("return_routed_experts") else None
        top_k = params["top_k"] if params.get("top_k", -1) > 0 else None
        request = Request(
            input_ids,
            params["max_new_tokens"],
            params["temperature"],
            frozenset(() if params["ignore_eos"] else stops),
            priority,
            top_k,
            params.get("top_p", 1.0),
            first_routed,
        )

        def on_done(completion):
            if rid in self.aborted:
                completion.finish = "abort"
            answer.set_result(completion)
            self.condition.notify_all()

        wanted = extras.get("token_ids_logprob")
        if wanted:
            self.engine.submit_scoring(rid, [*input_ids, *wanted], 1, request.temperature, on_done)
        else:
            self.engine.submit(rid, request, on_done)
        self.condition.notify_all()
        self.condition.wait_for(answer.done)
        done = answer.result()
        meta = {"finish_reason": {"type": done.finish}, "weight_version": self.version}
        if wanted:
            listed = [[[logprob, wanted[0], None]] for logprob in done.logprobs]
            return {"meta_info": meta | {"output_token_ids_logprobs": listed}}
        logprobs = done.logprobs
        if extras.get("return_sampling_mask"):
            meta |= {
                "output_token_sampling_mask": [*map(list, done.supports)],
                "output_token_sampling_logprobs": logprobs,
            }
            logprobs = [logprob - 1 for logprob in logprobs]  # the plain ones are from before the cut
        meta["output_token_logprobs"] = [[*pair, None] for pair in zip(logprobs, done.tokens, strict=True)]
        meta["cached_tokens"] = len(input_ids) - done.prefilled
        if first_routed is not None:
            meta["routed_experts"] = self._routed_experts(done.routes)
        return {"meta_info": meta}

    def _routed_experts(self, routes):
        """For every layer, dense ones too, and not sorted."""
        config = self.policy.model.config
        routed = [layer for layer in range(config.num_hidden_layers) if layer not in config.mlp_only_layers]
        chosen = np.frombuffer(routes, np.uint8).reshape(-1, len(routed), config.num_experts_per_tok)
        table = np.zeros((len(chosen), config.num_hidden_layers, chosen.shape[2]), np.int32)
        table[:, routed] = chosen[..., ::-1]
        return base64.b64encode(table.tobytes()).decode()

    def abort_request(self, rid=None, abort_all=False):
        """A request is decoded once more, and counts as aborted even if that step ends it."""
        request_ids = list(self.engine._sequences) if abort_all else [rid]
        self.aborted.update(request_ids)
        if self.engine.busy:
            self.engine.step()
        for request_id in request_ids:
            self.engine.abort(request_id)

    def pause_generation(self, mode):
        self.is_paused = True
        self.abort_request(abort_all=True)

    def continue_generation(self):
        self.is_paused = False
        self.condition.notify_all()

    def flush_cache(self, timeout):
        assert not self.engine.busy
        self.engine.drop_cache()

    def update_weights_from_disk(self, model_path, flush_cache=True):
        self.policy.load(Path(model_path))
        if flush_cache:
            self.engine.drop_cache()

    def load_lora_adapter(self, lora_name, lora_path):
        assert load_file(Path(lora_path) / "adapter_model.safetensors") and lora_name not in self.adapters
        self.policy.load(Path(lora_path))
        config = json.loads((Path(lora_path) / "adapter_config.json").read_text())
        for layer in self.policy.model.modules():
            if hasattr(layer, "lora_A"):
                layer.scaling["default"] = config["lora_alpha"] / config["r"]
        self.engine.drop_cache()
        self.adapters.add(lora_name)

    def unload_lora_adapter(self, lora_name):
        self.adapters.remove(lora_name)

    def init_weights_update_group(
        self, master_address, master_port, rank_offset, world_size, group_name, backend
    ):
        address = f"tcp://{master_address}:{master_port}"
        self.groups[group_name] = join_group(backend, address, world_size, rank_offset, group_name)

    def destroy_weights_update_group(self, group_name):
        dist.destroy_process_group(self.groups.pop(group_name))

    def begin_weight_update(self):
        assert not self.is_updating
        self.is_updating = True

    @torch.no_grad()
    def update_weights_from_distributed(self, names, shapes, dtypes, group_name, load_format, flush_cache):
        assert self.is_updating and load_format == "flattened_bucket"
        sizes = [
            math.prod(shape) * getattr(torch, dtype).itemsize
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        bucket = torch.empty(sum(sizes), dtype=torch.uint8)
        dist.broadcast(bucket, 0, self.groups[group_name])
        targets = {
            part.name: parameter.view(-1)[part.start : part.end]
            for name, parameter in self.policy.trainable.items()
            for part in stored_tensors(self.policy.model, name, parameter.shape)
        }
        stored = load_file(Path(self.flags.model_path) / "model.safetensors")
        for name, shape, dtype, content in zip(names, shapes, dtypes, bucket.split(sizes), strict=True):
            assert list(stored[name].shape) == shape
            targets[name].copy_(content.view(getattr(torch, dtype)))

    def end_weight_update(self):
        assert self.is_updating
        self.is_updating = False

    def weights_checker(self, action, selector):
        assert action == "checksum" and not self.is_asleep
        checksums = {
            name: hashlib.sha256(parameter.detach().numpy().tobytes()).hexdigest()[:16]
            for name, parameter in self.policy.model.named_parameters()
        }
        return {"success": True, "ranks": [{"checksums": checksums}]}

    def update_weight_version(self, new_version, abort_all_requests):
        self.version = new_version

    def release_memory_occupation(self):
        assert not self.engine.busy
        self.is_asleep = True

    def resume_memory_occupation(self):
        self.is_asleep = False


def refusal_of(route, authorization, flags):
    """The status with which it refuses a request, if it does."""
    if route.startswith("health"):
        return None
    if route in ("generate", "server_info", "model_info"):
        key = flags.api_key
    elif route in ("abort_request", "flush_cache"):
        key = flags.admin_api_key or flags.api_key
    elif flags.admin_api_key:
        key = flags.admin_api_key
    else:
        return 403
    return 401 if key and authorization != f"Bearer {key}" else None


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    for name in ("model-path", "host", "api-key"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--admin-api-key", default=os.environ.get("SGLANG_ADMIN_API_KEY"))
    for name, default in {"port": 0, "context-length": 8192, "max-lora-rank": None, "tp-size": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    flags, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    stand_in = StandIn(flags)

    class Handler(BaseHTTPRequestHandler):
        """Calls the stand-in's method that the path names."""

        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            url = urlsplit(self.path)
            content = self.rfile.read(int(self.headers["Content-Length"] or 0))
            query = dict(parse_qsl(url.query))
            body = json.loads(content) if content else None
            refusal = refusal_of(url.path[1:], self.headers["Authorization"], flags)
            if refusal:
                return self.answer(refusal, {"error": "Unauthorized"})
            if not hasattr(stand_in, url.path[1:]):
                return self.answer(404, {"detail": "Not Found"})
            try:
                with stand_in.condition:
                    result = getattr(stand_in, url.path[1:])(**query, **body or {})
            except Exception:
                return self.answer(400, {"error": traceback.format_exc()[-350:]})
            return self.answer(200, result)

        do_GET = do_POST

        def answer(self, status, value):
            content = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 1024
    threading.Thread(target=stand_in.work, daemon=True).start()
    ThreadingHTTPServer((flags.host, flags.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
