"""Stands in front of an SGLang server, and misbehaves in the ways that a file lists. Run as `sglang serve`.

It starts in a moment, so many tests can launch it in front of one server.
"""

import argparse
import http.client
import json
import random
import shutil
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

STALE_TENSOR = "model.layers.1.mlp.down_proj.weight"
UPSTREAM_KEY = "sesame"
DONE = {"success": True}


class Proxy(BaseHTTPRequestHandler):
    """Passes each request on, unless a fault says otherwise."""

    flags: argparse.Namespace
    scratch: Path

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"] or 0))
        faults = self.flags.faults.read_text().split()
        route = self.path.partition("?")[0][1:]
        with self.flags.faults.with_suffix(".log").open("a") as log:
            print(route, file=log)
        status, reply = self.answer(route, json.loads(content) if content else None, faults)
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def answer(self, route, body, faults):
        if f"ignores:{route}" in faults:
            return 200, DONE
        if f"lacks:{route}" in faults:
            return 404, {"detail": "Not Found"}
        if f"refuses:{route}" in faults:
            return 400, {"success": False, "message": "Unsupported"}
        if f"hangs:{route}" in faults:
            threading.Event().wait()
        if route == "update_weights_from_disk" and "keeps_one_tensor" in faults:
            body["model_path"] = self.edited(body["model_path"], self.with_one_old_tensor)
        if route == "update_weights_from_disk" and "quantises" in faults:
            body["model_path"] = self.edited(body["model_path"], quantised)
        if route == "update_weights_from_disk" and "ignores:flush_cache" in faults:
            body["flush_cache"] = False
        if route == "load_lora_adapter" and "keeps_adapter" in faults:
            if not (self.scratch / "adapter").exists():
                shutil.copytree(body["lora_path"], self.scratch / "adapter")
            body["lora_path"] = str(self.scratch / "adapter")
        if route == "generate" and "ignores_temperature" in faults:
            body["sampling_params"]["temperature"] = 1.0
        status, reply = self.forward(body)
        if route == "generate" and "jitters" in faults:
            for listed in reply["meta_info"].get("output_token_ids_logprobs", ()):
                listed[0][0] += random.uniform(-0.01, 0.01)
        if route == "generate" and "rounds_badly" in faults:  # and more so with each new set of weights
            loads = self.flags.faults.with_suffix(".log").read_text().count("update_weights_from_disk")
            for position, sampled in enumerate(reply["meta_info"].get("output_token_logprobs", ())):
                sampled[0] += 0.15 * loads * (-1) ** position
        if route == "server_info" and "is_old" in faults:
            reply["version"] = "0.4.6"
        if route == "server_info" and "quantises" in faults:
            reply["quantization"] = "w8a8_int8"
        return status, reply

    def forward(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.flags.upstream)
        content = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {UPSTREAM_KEY}"}
        connection.request(self.command, self.path, content, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")

    def edited(self, folder, edit):
        copy = shutil.copytree(folder, tempfile.mkdtemp(dir=self.scratch), dirs_exist_ok=True)
        file = Path(copy, "model.safetensors")
        save_file(edit(load_file(file)), file, {"format": "pt"})
        return str(copy)

    def with_one_old_tensor(self, tensors):
        old = load_file(Path(self.flags.model_path, "model.safetensors"))[STALE_TENSOR]
        return tensors | {STALE_TENSOR: old}

    def log_message(self, *_):
        pass


def quantised(tensors):
    return tensors | {name: np.round(tensor * 64) / 64 for name, tensor in tensors.items() if "_proj" in name}


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int)
    parser.add_argument("--upstream", type=int)
    parser.add_argument("--faults", type=Path)
    parser.add_argument("--model-path")
    Proxy.flags, _ = parser.parse_known_args()
    Proxy.scratch = Path(tempfile.mkdtemp(dir=Proxy.flags.faults.parent))
    ThreadingHTTPServer(("127.0.0.1", Proxy.flags.port), Proxy).serve_forever()


if __name__ == "__main__":
    main()
