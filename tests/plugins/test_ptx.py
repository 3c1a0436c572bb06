"""The PTX that engines get. Compiling and assembling it needs no GPU."""

import re
import subprocess
from dataclasses import replace
from functools import cache

import pytest
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas

from support import ROOT
from trifuse.plugins import MLSTM
from trifuse.plugins.launch import Call, Launch, Plugin, Tensor
from trifuse.plugins.lowering import PLUGINS, call_of, plugin_nodes
from trifuse.plugins.nodes import NoKernelError
from trifuse.plugins.ptx import PTX_VERSIONS, compile_call
from trifuse.tools.sample_ops import every_variant, fused_alone, lowered, mlstm_inputs

ASKED_FOR = [75, 87, 89, 90, 120]
VECTOR = Tensor("float32", (1,))


@cache
def calls():
    every = (call_of(node) for graph, _ in every_variant(1900) for node in plugin_nodes(lowered(graph)))
    return list({(call.plugin.name, call.inputs, *call.attributes.values()): call for call in every}.values())


def assemble(ptx, sm, folder):
    (folder / "kernel.ptx").write_text(ptx.text)
    target = re.search(r"\.target (\w+)", ptx.text)[1]
    assert target.removesuffix("a") == f"sm_{sm}"
    command = [get_ptxas(sm).path, "-v", f"-arch={target}", "kernel.ptx", "-o", "kernel.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("sm", ASKED_FOR)
def test_every_kernel_assembles_with_tensorrts_arguments_and_limits(sm, tmp_path):
    assert {call.plugin.name for call in calls()} == set(PLUGINS)
    for call in calls():
        ptx, launch = compile_call(call, sm), call.launch
        log = assemble(ptx, sm, tmp_path)
        header = re.search(rf"\.entry {ptx.entry}\(([^)]*)\)", ptx.text)[1]
        expected = ["u64"] * len(call.inputs) + ["u32"] * len(launch.scalars) + ["u64"] * len(launch.outputs)
        assert re.findall(r"\.param \.(\w+)", header) == expected
        assert max(map(int, re.findall(r"_param_(\d+)", ptx.text))) == len(expected) - 1
        static_shared = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        assert ptx.shared_memory + static_shared <= 48 * 1024
        assert re.search(r"\.reqntid (\d+)", ptx.text)[1] == str(ptx.threads)
        assert not re.search(r"nctapercluster|explicitcluster|tf32|\.extern \.func", ptx.text)
        assert f".version {PTX_VERSIONS[sm] / 10}" in ptx.text
        assert str(ROOT) not in ptx.text


@pytest.mark.parametrize("sm", sorted(set(PTX_VERSIONS) - set(ASKED_FOR)))
def test_the_largest_kernel_fits_every_other_architecture(sm, tmp_path):
    if sm == 110 and triton.__version__.startswith("3.6."):
        pytest.skip("Triton 3.6 does not know SM 110")
    graph, _ = fused_alone(MLSTM, mlstm_inputs(200, [1], "float16"))
    ptx = compile_call(call_of(plugin_nodes(lowered(graph))[-1]), sm)
    assemble(ptx, sm, tmp_path)
    assert ptx.shared_memory <= 48 * 1024


@pytest.mark.parametrize("half", [0, 1])
def test_the_largest_hidden_size_assembles(half, tmp_path):
    tiled = [call for call in calls() if call.plugin.name == "MLSTMTiled"][half]
    assemble(compile_call(replace(tiled, attributes={**tiled.attributes, "hidden": 4096}), 90), 90, tmp_path)


def test_different_kernels_have_different_names():
    compiled = {compile_call(call, 90) for call in calls()}
    assert len({ptx.entry for ptx in compiled}) == len(compiled) > len(PLUGINS)


@pytest.mark.parametrize("sm", ASKED_FOR)
def test_tiles_are_ordered_by_acquire_and_release_behind_barriers(sm):
    """The interpreter has one thread, so only the PTX can show this."""
    for call in (call for call in calls() if call.plugin.name == "MLSTMTiled"):
        accesses = re.findall(
            r"\b(bar\.sync|(?:ld|st|red|atom)\.global\S*|cp\.async\.c)", compile_call(call, sm).text
        )
        releases = [at for at, each in enumerate(accesses) if "gpu.release" in each]
        acquires = [at for at, each in enumerate(accesses) if "gpu.acquire" in each]
        assert len(releases) == 6 <= len(acquires)  # two stages in each of three shapes of tile
        assert all(accesses[at - 1] == "bar.sync" for at in releases)
        assert all(accesses[at + 1] == "bar.sync" for at in acquires)
        assert not any(".nc" in each for each in accesses)


@triton.jit
def with_descriptor(x, size, y):
    tile = tl.make_tensor_descriptor(x, [size, 16], [16, 1], [16, 16]).load([0, 0])
    tl.store(y + tl.arange(0, 16), tl.sum(tile, 0))


@triton.jit
def with_large_tiles(x, size, y):
    cell = tl.arange(0, 128)[:, None] * size + tl.arange(0, 128)[None, :]
    tl.store(y + cell, tl.dot(tl.load(x + cell), tl.load(y + cell)))


def call_to(kernel, scalars):
    return Call(Plugin("Probe", kernel, lambda x: Launch((x,), 1, scalars, {}), ("y",)), (VECTOR,), {})


def test_a_kernel_that_tensorrt_could_not_launch_is_refused():
    with pytest.raises(NoKernelError, match="uses Triton's scratch memory"):
        compile_call(call_to(with_descriptor, {"size": 1}), 120)
    with pytest.raises(NoKernelError, match="cannot compile with_descriptor for SM 90"):  # it needs a later ISA
        compile_call(call_to(with_descriptor, {"size": 1}), 90)
    with pytest.raises(NoKernelError, match=r"needs \d+ bytes of shared memory"):
        compile_call(call_to(with_large_tiles, {"size": 1}), 90)
    with pytest.raises(NoKernelError, match="not SM 72"):
        compile_call(calls()[0], 72)


def test_a_description_that_disagrees_with_its_kernel_is_refused():
    with pytest.raises(TypeError, match=r"described with \['x', 'length', 'y'\]"):
        compile_call(call_to(with_large_tiles, {"length": 1}), 90)
