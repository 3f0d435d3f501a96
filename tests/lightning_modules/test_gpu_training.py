"""Training on a GPU. Whatever a CPU can show of it runs there too."""

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from rich.console import Console

from advjury.callbacks import AtomicCheckpointIO, Checkpointing
from advjury.callbacks.progress import StageProgress, Vitals
from advjury.datamodules import AttackedDataModule, ImageDataModule
from advjury.distributed import ranks
from advjury.lightning_modules import ClassifierModule, EPSModule, InpainterModule, ShallowModule
from advjury.lightning_modules.layout import prefer_channels_last
from advjury.networks import build_network
from advjury.networks.agreement import FallbackWarning
from advjury.support.cuda import arithmetic
from advjury.support.output_hash import probes
from tests.attacks.models import small_cnn
from tests.helpers import write_shapes

pytestmark = pytest.mark.filterwarnings("error::advjury.networks.agreement.FallbackWarning")
gpu = pytest.mark.gpu
CUDA = torch.device("cuda")


def fit(module, data, *callbacks, device="cuda", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"enable_checkpointing": False, "limit_val_batches": 0, "max_epochs": 2}
    trainer = Trainer(accelerator=device, devices=1, callbacks=list(callbacks), **quiet | options)
    trainer.fit(module, data)
    return module.state_dict()


@pytest.fixture
def shapes(tmp_path):
    return {"source": write_shapes(tmp_path / "shapes.npz")}


class Layouts(Callback):
    """Notes whether the convolutions' weights are channels-last while they train."""

    def on_train_end(self, trainer, module):
        kernels = [weight for weight in module.parameters() if weight.ndim == 4]
        self.channels_last = all(weight.stride(1) == 1 for weight in kernels[1:])


def trained_resnet(shapes, device, **options):
    """Return the weights after two steps, and whether they were trained channels-last."""
    module = ClassifierModule("resnet20", optimizer="sgd", lr=0.001)
    data, layouts = ImageDataModule(shapes, batch_size=20), Layouts()
    with arithmetic(CUDA, tf32=False):
        weights = fit(module, data, layouts, device=device, max_steps=2, **options)
    assert all(weight.is_contiguous() for weight in weights.values())
    return weights, layouts.channels_last


@gpu
@pytest.mark.parametrize(
    ("precision", "error"), [("32-true", 1e-3), ("16-mixed", 2e-2), ("bf16-mixed", 5e-2)]
)
def test_training_in_channels_last_gives_the_cpus_weights(shapes, precision, error):
    found, channels_last = trained_resnet(shapes, "cuda", precision=precision)
    expected, on_cpu = trained_resnet(shapes, "cpu")
    assert channels_last and not on_cpu
    torch.testing.assert_close(found, expected, atol=error, rtol=error)


@gpu
@pytest.mark.parametrize("architecture", ["lenet", "vgg19", "resnet50", "resnet56"])
def test_rounding_alone_keeps_no_network_from_channels_last(architecture):
    network = build_network(architecture, (3, 32, 32), 10)
    prefer_channels_last(network, probes((3, 32, 32), CUDA))
    assert all(weight.stride(1) == 1 for weight in network.parameters() if weight.ndim == 4)


@pytest.mark.parametrize("wrong", [0, 1], ids=["of the input", "of the weights"])
def test_training_avoids_a_layout_whose_gradient_is_wrong(shapes, simulated_gpu, wrong):
    backward = torch.ops.aten.convolution_backward.default

    def faulty(gradient, x, weight, *rest):
        gradients = list(backward(gradient, x, weight, *rest))
        if not weight.is_contiguous() and gradients[wrong] is not None:
            gradients[wrong] = gradients[wrong].flip(3)
        return gradients

    simulated_gpu.replace_kernel(backward, faulty)
    with pytest.warns(FallbackWarning, match="without channels-last memory.*gradients differ"):
        found, channels_last = trained_resnet(shapes, "cuda")
    assert not channels_last
    torch.testing.assert_close(found, trained_resnet(shapes, "cpu")[0], atol=1e-3, rtol=1e-3)


def test_the_layouts_check_covers_batch_norm_in_training(simulated_gpu):
    backward = torch.ops.aten.native_batch_norm_backward.default

    def faulty(gradient, x, *rest):
        of_input, *others = backward(gradient, x, *rest)
        training = rest[5]
        return [of_input.flip(3) if training and not x.is_contiguous() else of_input, *others]

    simulated_gpu.replace_kernel(backward, faulty)
    with pytest.warns(FallbackWarning, match="gradients differ"):
        prefer_channels_last(build_network("resnet20", (3, 8, 8), 3), probes((3, 8, 8), CUDA))


class Thawing(Callback):
    """Freezes the first layer until the second epoch, and keeps its weight after each epoch."""

    def on_train_start(self, trainer, module):
        self.weight = next(module.parameters())
        self.history = [self.weight.detach().clone()]

    def on_train_epoch_start(self, trainer, module):
        self.weight.requires_grad_(trainer.current_epoch > 0)

    def on_train_epoch_end(self, trainer, module):
        self.history.append(self.weight.detach().clone())


@gpu
def test_a_layer_learns_once_a_callback_thaws_it(shapes):
    fit(ClassifierModule(), ImageDataModule(shapes, batch_size=40), thawing := Thawing())
    first, frozen, thawed = thawing.history
    assert torch.equal(frozen, first) and not torch.equal(thawed, first)


@gpu
def test_anomaly_detection_changes_no_weight(shapes):
    def trained(**options):
        with arithmetic(CUDA, tf32=False):
            return fit(ClassifierModule(), ImageDataModule(shapes, batch_size=40), **options)

    torch.testing.assert_close(trained(detect_anomaly=True), trained(), atol=0, rtol=0)


@gpu
def test_no_capture_forbids_a_loaders_thread_to_pin_memory(shapes, monkeypatch):
    """In any mode but `thread_local`, that thread's calls would spoil the capture."""
    modes, graph = [], torch.cuda.graph

    def noting(*arguments, capture_error_mode="global", **options):
        modes.append(capture_error_mode)
        return graph(*arguments, capture_error_mode=capture_error_mode, **options)

    monkeypatch.setattr(torch.cuda, "graph", noting)
    loading = {"images": shapes, "batch_size": 16, "transform": torch.fliplr, "num_workers": 1}
    fit(ClassifierModule(), ImageDataModule(**loading), max_epochs=1)
    assert not modes
    attacks = {"groups": {"g": {"attack": "bim", "loss": ["ace", "kl", "fr", "gini"]}}}
    fit(ShallowModule(), AttackedDataModule(small_cnn(3, 3), attacks, **loading), max_epochs=1)
    assert set(modes) == {"thread_local"}


class NoWaiting(Callback):
    """From the second batch of the second epoch on, a wait for the GPU is an error."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        watched = trainer.current_epoch == 1 and index + 2 < trainer.num_training_batches
        torch.cuda.set_sync_debug_mode("error" if watched else "default")


@gpu
@pytest.mark.parametrize("name", ["classifier", "adversarial", "inpainter", "eps", "shallow"])
def test_a_training_step_never_waits_for_the_device(name, shapes, tmp_path):
    sizes = {"images": shapes, "batch_size": 16}
    attack = {"attack": "bim", "steps": 2}
    module, data = (
        {
            "classifier": lambda: ClassifierModule(shift=1, flip=True),
            "adversarial": lambda: ClassifierModule(attack=attack),
            "inpainter": InpainterModule,
            "eps": EPSModule,
            "shallow": ShallowModule,
        }[name](),
        ImageDataModule(**sizes),
    )
    if name == "shallow":
        attacks = {"groups": {"g": attack | {"loss": ["ace", "kl", "fr", "gini"]}}}
        data = AttackedDataModule(small_cnn(3, 3), attacks, remember_logits=True, **sizes)
    callbacks = NoWaiting(), Vitals(), StageProgress("", Console()), Checkpointing(tmp_path)
    try:
        options = {"enable_checkpointing": True, "plugins": AtomicCheckpointIO()}
        fit(module, data, *callbacks, **options, log_every_n_steps=1000)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 12


def test_a_training_step_pickles_nothing_and_leaves_the_generator(shapes, tmp_path, monkeypatch):
    gathered, gather = [], ranks.gather
    monkeypatch.setattr(ranks, "gather", lambda value: gathered.append(1) or gather(value))
    data = ImageDataModule(shapes, batch_size=8)
    module, state = ClassifierModule(shift=1), torch.get_rng_state()
    fit(module, data, Checkpointing(tmp_path), device="cpu", enable_checkpointing=True)
    assert module.trainer.global_step == 24 and len(gathered) <= 2
    assert torch.equal(torch.get_rng_state(), state)
