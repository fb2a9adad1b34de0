"""Compiles the GPU kernels without a GPU, and prints what each needs.

Run as `python -m tests.training.paths.compile_kernels`, outside Triton's interpreter.
"""

import re
import subprocess
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fedrobust.models.building import build_model
from fedrobust.training.paths.compiled import launches
from fedrobust.training.paths.fused.gpu.launches import COMPILER_OPTIONS
from fedrobust.training.paths.fused.gpu.path import TritonPath
from tests.support.data import random_federation, random_network
from tests.support.oracles import build_path
from tests.training.paths.test_fused_dropout import SHAPE, dropout_everywhere

# The least that a block gets on any card from compute capability 8.0 on.
SHARED_MEMORY = 99 * 1024
TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.uint8: "*u8"}
TYPES |= {torch.int8: "*i8", torch.int32: "*i32", torch.int64: "*i64"}


def compile_launch(launch, capability):
    names = launch.kernel.arg_names
    signature = {
        name: TYPES[tensor.dtype] for name, tensor in zip(names, launch.arguments, strict=False)
    }
    assert list(signature) + [name for name in names if name in launch.constants] == names
    assert all(tensor.data_ptr() % 16 == 0 for tensor in launch.arguments)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    signature |= dict.fromkeys(names[len(signature) :], "constexpr")
    source = ASTSource(launch.kernel, signature, launch.constants, aligned)
    options = launch.options | COMPILER_OPTIONS
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def registers_and_stack(compiled):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.search(r"REG:\d+ STACK:\d+", usage)[0]


def compile_network(module, shape, classes, batch_size, precision):
    data = random_federation([batch_size], shape, classes)
    with patch("fedrobust.training.paths.fused.gpu.path.GraphedStep"):
        path = build_path(TritonPath, module, data, batch_size, precision, cohort=52)
    rates = torch.zeros(1, batch_size)
    gather = path._training.gather(path.examples, rates.long(), rates)
    compile_launches([gather, *path.step_launches, *path.evaluation.forward], precision)


def compile_convolution(side, inputs, outputs, kernel, stride, padding, precision):
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    images = torch.zeros(1, 16, side, side, inputs, dtype=dtype)
    weights = torch.zeros(1, kernel, kernel, inputs, outputs, dtype=dtype)
    geometry = (stride, stride), (padding, padding)
    forward = launches.convolve(images, weights, *geometry)
    errors = forward.arguments[-1]
    backward = (
        launches.image_gradient(errors, weights, images.shape, *geometry),
        launches.weight_gradient(images, errors, weights.shape, *geometry),
    )
    compile_launches([forward, *backward], precision)


def compile_launches(all_launches, precision):
    for capability in (80, 90):
        for launch in all_launches:
            compiled = compile_launch(launch, capability)
            shared, ptx = compiled.metadata.shared, compiled.asm["ptx"]
            print(
                f"{precision} sm_{capability} {compiled.name} {launch.tiles} shared:{shared}",
                registers_and_stack(compiled),
                *(feature for feature in ("wgmma", "mma.sync", "cp.async") if feature in ptx),
            )
            assert shared <= SHARED_MEMORY
            assert compiled.metadata.enable_fp_fusion
            assert "atom." not in ptx
            assert precision == "bf16" or "tf32" not in ptx


if __name__ == "__main__":
    convnet = build_model("convnet", (1, 28, 28), 62, seed=0)
    compile_network(convnet, (1, 28, 28), 62, 16, "bf16")
    compile_network(convnet, (1, 28, 28), 62, 16, "float32")
    compile_network(*random_network(3), 10, "bf16")
    compile_network(dropout_everywhere(), SHAPE, 3, 4, "bf16")
    compile_convolution(28, 16, 32, 3, 2, 1, "bf16")
    compile_convolution(7, 128, 128, 3, 1, 1, "bf16")  # the largest tiles
