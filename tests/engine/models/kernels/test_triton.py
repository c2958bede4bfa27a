"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for two real architectures."""

import json
import os
import subprocess
import sys

import pytest

from engine.models.kernel_validation import GPU_TOLERANCES

triton = pytest.importorskip("triton")

MIN_SHARED_MEMORY_BYTES = 99 * 1024  # of any GPU that supports bfloat16

# Triton selects its interpreter when a kernel is defined, so this needs a separate process.
INTERPRETER_SCRIPT = """
import json, torch
from engine.models.kernel_validation import GPU_TOLERANCES, compute_gpu_kernel_error
from engine.models.kernels import rollout_gpu

def compute_errors(hidden_dim):
    return {output: compute_gpu_kernel_error(torch.device("cpu"), hidden_dim, output) for output in GPU_TOLERANCES}

def launch_with_swapped_axes(kernel, inputs, *tensors, launch=rollout_gpu._launch, **constants):
    launch(kernel, (*inputs[:2], inputs[2].flip(-1), *inputs[3:]), *tensors, **constants)

errors = compute_errors(16)
rollout_gpu._launch = launch_with_swapped_axes
print(json.dumps([errors, compute_errors(32)]))
"""


@pytest.mark.slow
def test_validation_accepts_kernels_and_rejects_faulty_ones():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", INTERPRETER_SCRIPT]
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    errors, errors_with_swapped_axes = json.loads(process.stdout)
    for output, tolerance in GPU_TOLERANCES.items():
        assert errors[output] < 1e-4
        assert errors_with_swapped_axes[output] > tolerance


@pytest.mark.parametrize(("capability", "output"), [(90, "distances"), (80, "latents"), (80, "gradients")])
def test_kernel_uses_tensor_cores_and_fits_shared_memory(capability, output, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from engine.models.kernels.rollout_gpu import LAUNCH_OPTIONS, SIZE_ARGUMENTS, backward_kernel, forward_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"HIDDEN_DIM": 32, "DTYPE": triton.language.bfloat16}
    kernel = backward_kernel if output == "gradients" else forward_kernel
    if kernel is forward_kernel:
        constants["DISTANCES"] = output == "distances"
    signature = {name: "*bf16" if name == "smoothing_matrix" else "*fp32" for name in kernel.arg_names}
    signature |= dict.fromkeys(constants, "constexpr") | dict.fromkeys(SIZE_ARGUMENTS, "i32")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), LAUNCH_OPTIONS)
    assert "mma" in compiled.asm["ptx"]
    assert compiled.metadata.shared < MIN_SHARED_MEMORY_BYTES
