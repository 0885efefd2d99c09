PYTHON ?= python3
HARBOR_PYTHON ?= python3.12
FREEWHEEL_VLLM ?= vllm
export FREEWHEEL_VLLM
FREEWHEEL_RAYJOB_CRD ?= .venv/ray.io_rayjobs.yaml
export FREEWHEEL_RAYJOB_CRD
BIN := .venv/bin

.PHONY: demo test test-unit test-long lint keys chaos test-gpu test-kernels gpu-report test-cluster test-hosts test-slurm test-kuberay test-harbor test-vllm test-sglang test-mini-swe-agent test-install bench bench-vllm bench-graders bench-learning bench-stability study

demo: .venv/installed
	$(BIN)/freewheel train vault-ppo

# In the order of their names, the slow integration tests come first, and no worker is left alone at the end.
# Many tests wait for another process, so three workers keep two cores busy.
test: .venv/installed
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -m "not (long or cluster or hosts or slurm or kuberay or vllm or sglang)"

test-unit: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not long" tests/unit

test-long: .venv/installed
	$(BIN)/pytest -n 2 -m long

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

keys: .venv/installed
	$(BIN)/python tools/key_reference.py

chaos: .venv/installed
	PYTHONPATH=tests $(BIN)/python -m support.chaos

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

test-kernels: .venv/triton
	TRITON_INTERPRET=1 PYTHONPATH=$(CURDIR)/$< $(BIN)/pytest tests/integration/model/test_interpreted_kernels.py

gpu-report: .venv/installed
	$(BIN)/python benchmarks/gpu_report.py $(PARTS)

test-cluster: .venv/installed
	tests/support/isolated.sh $(BIN)/pytest -m cluster -rP

test-hosts: .venv/installed
	$(BIN)/pytest -m hosts -rP

test-slurm: .venv/installed
	$(BIN)/pytest -m slurm -rP

test-kuberay: .venv/installed $(FREEWHEEL_RAYJOB_CRD)
	$(BIN)/pytest -m kuberay

test-harbor: .venv/installed .venv/harbor
	FREEWHEEL_HARBOR_PYTHON=$(CURDIR)/.venv/harbor/bin/python $(BIN)/pytest -m harbor

test-vllm: .venv/installed
	$(BIN)/python -c "from freewheel.model.folder import find_model; find_model('HuggingFaceTB/SmolLM2-135M-Instruct')"
	tests/support/isolated.sh $(BIN)/pytest -m vllm -rP --timeout 3600

test-sglang: .venv/sglang-cpu
	FREEWHEEL_SGLANG_PYTHON=$(CURDIR)/$</bin/python tests/support/isolated.sh $(BIN)/pytest -m sglang -rP --timeout 3600

test-mini-swe-agent: .venv/mini-swe-agent
	FREEWHEEL_MINI_SWE_AGENT=$(CURDIR)/$< tests/support/isolated.sh $(BIN)/pytest tests/integration/envs/test_mini_swe_agent.py

test-install: .venv/installed
	PYTHON=$(PYTHON) tests/support/install.sh

bench: .venv/installed
	$(BIN)/python benchmarks/versus_trl.py calculator
	$(BIN)/python benchmarks/versus_trl.py bfcl
	$(BIN)/python benchmarks/versus_trl.py vault-grpo
	$(BIN)/python benchmarks/versus_trl.py vault-ppo
	$(BIN)/python benchmarks/scheduling.py
	$(BIN)/python benchmarks/controller.py
	$(BIN)/python benchmarks/controller.py --logging
	$(BIN)/python benchmarks/rollout_workers.py
	$(BIN)/python benchmarks/rollout_workers.py --large
	$(BIN)/python benchmarks/continuing.py
	$(BIN)/python benchmarks/branch.py
	$(BIN)/python benchmarks/tool_runtime.py
	$(BIN)/python benchmarks/task_files.py
	$(BIN)/python benchmarks/play.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/context_parallel.py
	$(BIN)/python benchmarks/gateway.py
	$(BIN)/python benchmarks/sandbox.py
	$(BIN)/python benchmarks/gateway_requests.py
	$(BIN)/python benchmarks/long_episodes.py
	$(BIN)/python benchmarks/shared_prompt.py
	$(BIN)/python benchmarks/precision.py
	$(BIN)/python benchmarks/dashboard.py
	$(BIN)/python benchmarks/eval_memory.py
	$(BIN)/python benchmarks/plain_path.py
	$(BIN)/python benchmarks/routing_replay.py

bench-vllm: .venv/installed
	$(BIN)/python benchmarks/versus_vllm.py $(FREEWHEEL_VLLM)

bench-graders: .venv/installed
	$(BIN)/python benchmarks/graders.py

bench-learning: .venv/installed
	$(BIN)/python benchmarks/vault_learning.py
	$(BIN)/python benchmarks/presets.py
	$(BIN)/python benchmarks/distillation.py teacher runs/vault-teacher
	$(BIN)/python benchmarks/distillation.py whole-runs runs/vault-teacher --seeds 1 2 3 4 5 6
	$(BIN)/python benchmarks/distillation.py self runs/vault-teacher
	$(BIN)/python benchmarks/turn_credit.py
	$(BIN)/python benchmarks/early_credit.py
	$(BIN)/python benchmarks/study_published.py
	$(BIN)/python benchmarks/wrong_answers.py
	$(BIN)/python benchmarks/vault_families.py
	$(BIN)/python benchmarks/research.py

bench-stability: .venv/installed
	$(BIN)/python benchmarks/stability.py

study: .venv/installed
	$(BIN)/python benchmarks/study.py

# Apart from the rest, since torch behaves differently once it can import Triton.
.venv/triton: .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $@ 'triton==3.6.0'

# An environment of its own, without the packages for GPUs that SGLang asks for.
.venv/sglang-cpu: tests/support/sglang_requirements.txt | .venv/installed
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --no-compile $(PIP_FLAGS) --requirement $<
	$@/bin/pip install --quiet --no-compile --no-deps 'sglang==1.0.*' 'xgrammar==0.2.9' 'apache-tvm-ffi==0.1.11' 'torchvision==0.28.*'
	touch $@

# Apart from the rest, since it brings LiteLLM and some seventy other packages.
.venv/mini-swe-agent: .venv/installed
	$(BIN)/pip install --quiet --no-compile --upgrade --target $@ 'mini-swe-agent==2.4.*'

# An environment of its own, since Harbor needs Python 3.12 or later.
.venv/harbor: | .venv/installed
	$(HARBOR_PYTHON) -m venv $@
	$@/bin/pip install --quiet --no-compile 'harbor==0.26.*' psutil  # the tests' provider imports it

# The test checks its hash.
.venv/ray.io_rayjobs.yaml: | .venv/installed
	curl --fail --silent --show-error --remove-on-error --output $@ \
		https://raw.githubusercontent.com/ray-project/kuberay/v1.7.0/ray-operator/config/crd/bases/ray.io_rayjobs.yaml

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@
