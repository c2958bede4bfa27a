"""Each CPU kernel against the module that it replaces, for each instruction set that this CPU can run."""

import gc
import platform
import weakref

import pytest
import torch

from engine.card import Design
from engine.models.base import View
from engine.models.heat_diffusion import BORDER_WEIGHTS, make_border_map
from engine.models.kernel_validation import get_predictor_weights
from engine.models.kernels import (
    diffusion_cpu,
    encoder_cpu,
    locator_cpu,
    nearest_cpu,
    rollout_cpu,
    vector_cpu,
    vector_training,
    vector_training_cpu,
)
from engine.models.kernels.ir_builder import INT, LANES, VECTOR, IRBuilder, transpose
from engine.models.kernels.jit import AVX2, AVX512, BFLOAT16, Kernel, get_cpu_targets
from engine.models.spatial import SpatialModel
from engine.models.vector import LATENT_DIM, GaussianPool, VectorModel

ALL_TARGETS = [BFLOAT16, AVX512, AVX2]


@pytest.fixture(params=ALL_TARGETS, ids=lambda target: target.name)
def target(request):
    if request.param not in get_cpu_targets():
        pytest.skip(f"this CPU cannot run {request.param.name}")
    return request.param


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def set_thread_count():
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)


def make_spatial_model(hidden_dim=32, channel_count=2):
    model = SpatialModel(Design(model="spatial", width=hidden_dim, planes=channel_count))
    torch.nn.init.normal_(model.scatter.weight, std=0.05)
    torch.nn.init.normal_(model.diffusion.out.weight, std=0.3)
    return model


def compute_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def compute_gradient_error(actual, expected, inputs):
    direction = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, inputs, direction) for output in (actual, expected)]
    return torch.tensor([compute_error(*pair) for pair in zip(*gradients, strict=True)]).max()


def compile_counting_kernel(target):
    """Each job increments its own counter."""
    builder = IRBuilder()
    counts = builder.add_tensor_argument(INT, 0)
    for job in builder.parallel_loop():
        counts[job] += 1
    return Kernel(builder, target)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM compiles for the host's architecture")
@pytest.mark.parametrize(
    ("compile_kernel", "arguments"),
    [
        (rollout_cpu.compile_forward_kernel, (4,)),
        (rollout_cpu.compile_backward_kernel, (4,)),
        (vector_cpu.compile_forward_kernel, (16, 4)),
        (nearest_cpu.compile_search_kernel, (16,)),
    ],
)
def test_bfloat16_kernels_compile_on_any_x86_cpu(compile_kernel, arguments):
    assert compile_kernel(BFLOAT16, *arguments)._address


def test_kernel_constants_equal_module_buffers():
    model = make_spatial_model()
    assert encoder_cpu.make_blur_matrix().equal(model.halve.taps)
    assert diffusion_cpu.make_edge_endpoints().equal(model.diffusion.ends)


@pytest.mark.parametrize(("thread_count", "job_count", "chunk_size"), [(1, 5, 2), (3, 1000, 7), (3, 1, 1), (2, 0, 1)])
def test_each_job_runs_once(target, set_thread_count, thread_count, job_count, chunk_size):
    set_thread_count(thread_count)
    counts = torch.zeros(job_count + 8, dtype=torch.long)
    compile_counting_kernel(target)(counts, job_count=job_count, chunk_size=chunk_size)
    assert counts.tolist() == [1] * job_count + [0] * 8


def test_kernel_in_reference_cycle_is_freed(target):
    kernel = compile_counting_kernel(target)
    kernel.cycle = kernel
    reference = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert reference() is None


def test_transpose(target):
    builder = IRBuilder()
    rows = builder.add_tensor_argument(VECTOR, LANES)
    for _ in builder.parallel_loop():
        for index, row in enumerate(transpose([rows[index] for index in range(LANES)])):
            rows[index] = row
    matrix = torch.randn(LANES, LANES)
    transposed = matrix.clone()
    Kernel(builder, target)(transposed, job_count=1)
    assert transposed.equal(matrix.T)


@pytest.mark.parametrize(("hidden_dim", "context_count"), [(32, 3), (32, 1), (4, 3), (64, 1)])
def test_spatial_rollout_and_gradients_match_module(target, hidden_dim, context_count):
    model = make_spatial_model(hidden_dim)
    latents = torch.randn(3, 2, 16, 16)
    contexts = torch.randn(context_count, 16, 16, 2).movedim(3, 1)  # not contiguous
    actions = torch.randn(3, 2, 4, 2)
    inputs = [tensor.requires_grad_() for tensor in (latents, contexts, actions, *get_predictor_weights(model))]
    expected = model.rollout(View(latents, contexts), actions)
    actual = rollout_cpu.Rollout.apply(target, *inputs)
    initial = latents[:, None, None]
    # Rounding to bfloat16 flips a few ReLUs, and each flip changes a gradient by a whole term.
    tolerance, gradient_tolerance = (0.01, 0.12) if target is BFLOAT16 else (1e-5, 5e-3)
    assert compute_error(actual - initial, expected - initial) < tolerance
    assert compute_gradient_error(actual, expected, inputs) < gradient_tolerance


def test_spatial_rollout_is_independent_of_batch_and_threads(target, set_thread_count):
    weights = get_predictor_weights(make_spatial_model())
    latents, contexts = torch.randn(2, 5, 2, 16, 16)
    actions = torch.randn(5, 7, 6, 2)

    def run_rollout(thread_count):
        set_thread_count(thread_count)
        predicted = rollout_cpu.Rollout.apply(target, latents, contexts, actions, *weights)
        return [predicted, *torch.autograd.grad(predicted, weights, predicted.detach())]

    serial_results = run_rollout(1)
    assert all(serial.equal(parallel) for serial, parallel in zip(serial_results, run_rollout(3), strict=True))
    single = rollout_cpu.rollout(target, latents[3:4], contexts[3:4], actions[3:4, 5:6, :4], *weights)
    assert single[0, 0].equal(serial_results[0][3, 5, :4])


@pytest.mark.parametrize("hidden_dim", [256, 12])
def test_vector_rollout_matches_module_in_any_batch(target, hidden_dim):
    model = VectorModel(Design(model="vector", width=hidden_dim))
    latents = torch.randn(3, LATENT_DIM)
    actions = torch.randn(3, 47, 5, 2)
    actual = vector_cpu.rollout(target, latents, actions, *model.change.parameters())
    expected = model.rollout(View(latents, latents[:, :0]), actions)
    initial = latents[:, None, None]
    assert compute_error(actual - initial, expected - initial) < (0.01 if target is BFLOAT16 else 1e-5)
    single = vector_cpu.rollout(target, latents[2:], actions[2:, 40:41], *model.change.parameters())
    assert single[0, 0].equal(actual[2, 40])


@pytest.mark.parametrize(("hidden_dim", "action_size", "sample_count"), [(48, 3, 1), (48, 3, 2), (12, 2, 2)])
def test_vector_gradients_match_autograd(target, hidden_dim, action_size, sample_count):
    """A `hidden_dim` of 12 takes the PyTorch passes, which a GPU uses."""
    model = VectorModel(Design(model="vector", width=hidden_dim, action_size=action_size))
    latents = torch.randn(5, LATENT_DIM, requires_grad=True)
    actions = torch.randn(5, sample_count, 6, action_size, requires_grad=True)
    actual = vector_training.rollout(target, latents, actions, *model.change.parameters())
    expected = model.rollout(View(latents, latents[:, :0]), actions)
    assert compute_error(actual, expected) < 1e-5
    assert compute_gradient_error(actual, expected, [latents, actions, *model.change.parameters()]) < 1e-5


@pytest.mark.parametrize("image_size", [16, 48])
def test_pooling_matches_module(target, image_size):
    pool = GaussianPool(image_size)
    observations = torch.randn(13, 3, image_size, image_size)
    assert compute_error(vector_training_cpu.pool(target, observations, pool.taps), pool(observations)) < 1e-5


@pytest.mark.parametrize("channel_count", [2, 3])
def test_encoder_and_gradients_match_module(target, channel_count):
    model = make_spatial_model(channel_count=channel_count)
    observations = torch.rand(19, channel_count, 32, 32)
    weights = [*model.look.parameters(), *model.sort.parameters()]
    actual = torch.cat(encoder_cpu.Encode.apply(target, observations, *weights))
    expected = torch.cat(model.encode(observations))
    assert compute_error(actual, expected) < 1e-5
    assert compute_gradient_error(actual, expected, weights) < 5e-3


def test_locator_matches_module(target):
    locator = make_spatial_model().locator
    for weight in locator.parameters():
        torch.nn.init.normal_(weight)
    latents = torch.randn(3, 100, 2, 16, 16)
    latents[0, 0] = -100 * locator.salience.detach()[:, None, None]  # no mass at all
    latents[0, 1, 0, 5, 5] = torch.nan
    weights = (locator.salience, locator.threshold, locator.axes, locator.moments)
    actual = locator_cpu.predict_positions(target, latents, *weights)
    torch.testing.assert_close(actual, locator(latents), atol=1e-4, rtol=1e-4, equal_nan=True)


def test_diffusion_and_gradients_match_dense_inverse(target):
    model = make_spatial_model()
    contexts = torch.randn(2, 2, 16, 16)
    latents = torch.randn(2, 19, 2, 16, 16)
    actual = diffusion_cpu.Diffuse.apply(target, model.diffusion.conductance(contexts), latents * model.diffusion.rim)
    expected = model.get_smoothing_fn(contexts)(latents)
    assert compute_error(actual, expected) < 1e-4
    assert compute_gradient_error(actual, expected, list(model.diffusion.parameters())) < 1e-3


def test_diffusion_conserves_mass_and_stops_at_zero_conductance(target):
    horizontal = torch.full((16, 15), 50.0)
    horizontal[:, 7] = 0
    conductance = torch.cat([horizontal.flatten(), torch.full((240,), 50.0)])[None]
    impulse = torch.zeros(1, 1, 2, 16, 16)
    impulse[..., 3, 2] = 1
    smoothed = diffusion_cpu.Diffuse.apply(target, conductance, impulse)
    assert smoothed[..., :8].sum() == pytest.approx(2, abs=1e-3)
    assert smoothed[..., :8].min() > 1e-3
    assert not smoothed[..., 8:].any()


@pytest.mark.parametrize("rim_weights", [BORDER_WEIGHTS, (2.0,)])
def test_distances_match_smoothed_latents(target, rim_weights):
    model = make_spatial_model()
    model.diffusion.rim.copy_(make_border_map(rim_weights, 16))
    context = torch.randn(1, 2, 16, 16)
    latents = torch.randn(3, 5, 7, 2, 16, 16)
    goals = torch.randn(3, 2, 16, 16)
    differences = (latents - goals[:, None, None]).flatten(0, 2)
    expected = model.get_smoothing_fn(context)(differences[None]).view(3, 5, 7, -1).norm(dim=-1)
    actual = diffusion_cpu.compute_distances(target, model.diffusion.conductance(context), rim_weights, latents, goals)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("count", "size", "density"), [(1, 32, 1), (203, 32, 1), (203, 512, 0.02)])
def test_sparse_index_finds_nearest_neighbor(target, count, size, density):
    references = torch.randn(size) + torch.randn(count, size) * (torch.rand(count, size) < density)
    queries = references[torch.randint(count, (150,))] + 0.7 * torch.randn(150, size)
    distances = torch.cdist(queries.double(), references.double())
    indices = nearest_cpu.SparseIndex(target, references).find_nearest(queries)
    torch.testing.assert_close(distances.gather(1, indices[:, None])[:, 0], distances.amin(1), rtol=1e-4, atol=0)


def test_non_finite_query_gets_valid_index(target):
    queries = torch.tensor([[torch.nan] * 32, [torch.inf] * 32])
    indices = nearest_cpu.SparseIndex(target, torch.randn(9, 32)).find_nearest(queries)
    assert all(0 <= index < 9 for index in indices.tolist())
