"""JIT compilation of a kernel for this CPU with LLVM, and its execution on PyTorch's OpenMP threads."""

import ctypes
import sys
from array import array
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine.devices import has_bfloat16
from engine.models.kernels.ir_builder import FLOAT, LANES, VECTOR, IRBuilder, Value

BFLOAT16_VECTOR = f"<{2 * LANES} x bfloat>"
INT16_VECTOR = f"<{2 * LANES} x i16>"
INT32_VECTOR = f"<{LANES} x i32>"


@dataclass(frozen=True)
class CpuTarget:
    """An instruction set. A lane is a 32-bit word that packs one float32 or two bfloat16 values."""

    name: str
    llvm_cpu: str
    pack_size: int  # values per word
    tile_rows: int  # vectors in the register tile of a matrix product

    def pack(self, vectors: list[Value]) -> Value:
        """Pack `pack_size` float32 vectors into one vector of words."""
        if self.pack_size == 1:
            return vectors[0]
        rounded = vectors[0].builder.call(BFLOAT16_VECTOR, "x86.avx512bf16.cvtne2ps2bf16.512", *reversed(vectors))
        return rounded.shuffle([lane + offset for lane in range(LANES) for offset in (0, LANES)]).bitcast(VECTOR)

    def relu(self, words: Value) -> Value:
        """ReLU of packed values, as an integer maximum: a negative float is also a negative integer."""
        integer_type = INT16_VECTOR if self.pack_size == 2 else INT32_VECTOR
        zeros = Value(words.builder, integer_type, "zeroinitializer")
        return words.builder.call(integer_type, "smax", words.bitcast(integer_type), zeros).bitcast(VECTOR)

    def dot(self, accumulator: Value, words: Value, weight: Value) -> Value:
        """Add to `accumulator` the dot product of each lane of `words` with the packed `weight`."""
        builder = accumulator.builder
        if self.pack_size == 1:
            return builder.fma(words, weight, accumulator)
        weights = builder.cast(weight, VECTOR) if weight.type == FLOAT else weight
        operands = (words.bitcast(BFLOAT16_VECTOR), weights.bitcast(BFLOAT16_VECTOR))
        return builder.call(VECTOR, "x86.avx512bf16.dpbf16ps.512", accumulator, *operands)


BFLOAT16 = CpuTarget("AVX-512 bfloat16", "x86-64-v4", pack_size=2, tile_rows=4)
AVX512 = CpuTarget("AVX-512 float32", "x86-64-v4", pack_size=1, tile_rows=4)
AVX2 = CpuTarget("AVX2 float32", "x86-64-v3", pack_size=1, tile_rows=1)


@cache
def get_cpu_targets() -> tuple[CpuTarget, ...]:
    """The targets that this machine can run, fastest first."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return ()
    if has_bfloat16(torch.device("cpu")):
        return BFLOAT16, AVX512, AVX2
    return {"AVX512": (AVX512, AVX2), "AVX2": (AVX2,)}.get(torch.backends.cpu.get_cpu_capability(), ())


@cache
def _load_gomp_parallel() -> Any:
    """`GOMP_parallel` of PyTorch's OpenMP runtime. A second thread pool would compete with PyTorch's for the cores."""
    gomp_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    gomp_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    gomp_parallel.restype = None
    return gomp_parallel


class Kernel:
    """The function of `builder`, compiled for `target`."""

    def __init__(self, builder: IRBuilder, target: CpuTarget) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = "+avx512bf16" if target.pack_size == 2 else ""
        machine = llvm.Target.from_default_triple().create_target_machine(target.llvm_cpu, features, opt=1, jit=True)
        module = llvm.parse_assembly(builder.to_text())  # a private context could be freed before its engine
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # promotes stack arrays to registers; the IR needs no other optimization
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._address = self._engine.get_function_address("kernel")

    def __call__(self, *arguments: Tensor | int, job_count: int, chunk_size: int = 1) -> None:
        """Run the kernel. `arguments` are in their order of declaration; their types and shapes are not checked."""
        if not job_count:
            return
        contiguous_arguments = [value if isinstance(value, int) else value.contiguous() for value in arguments]
        values = [value if isinstance(value, int) else value.data_ptr() for value in contiguous_arguments]
        words = array("q", [0, *values, job_count, chunk_size])
        # All threads or one: OpenMP terminates the threads that a smaller team leaves out.
        thread_count = torch.get_num_threads() if job_count > chunk_size else 1
        _load_gomp_parallel()(self._address, words.buffer_info()[0], thread_count, 0)
