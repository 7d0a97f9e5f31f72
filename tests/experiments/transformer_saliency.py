"""How often a saliency map peaks on the patch that decides the class, in small transformers.

Half of the tiles have a bright patch in the first band, which is their class. Every tile also has
an equally bright patch in the second band, which means nothing. Each row gives the percentage of
positive tiles whose map peaks in the right cell of 16, for each seed: with irfail's map, and with
Grad-CAM++ on the last layer whose patch tokens reach the head.

    python tests/experiments/transformer_saliency.py
"""

from collections.abc import Callable

import numpy as np
import torch
from pytorch_grad_cam import GradCAMPlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from timm.models import Levit, SwinTransformer, VisionTransformer
from torch import Tensor, nn

import irfail
from irfail.measures.saliency_target import find_saliency_target

TILE_SIZE = 32
CELL_SIZE = 8
SEEDS = (0, 1, 2)
OPTIONS = {"img_size": TILE_SIZE, "in_chans": 3, "num_classes": 2}
VIT_OPTIONS = OPTIONS | {"patch_size": CELL_SIZE, "embed_dim": 24, "num_heads": 2}
NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "ViT": lambda: VisionTransformer(**VIT_OPTIONS, depth=3),
    "ViT with registers": lambda: VisionTransformer(**VIT_OPTIONS, depth=2, reg_tokens=8),
    "ViT with mean pooling": lambda: VisionTransformer(**VIT_OPTIONS, depth=2, global_pool="avg"),
    "Swin": lambda: SwinTransformer(
        **OPTIONS, embed_dim=12, depths=(1, 1), num_heads=(1, 2), window_size=4
    ),
    "LeViT": lambda: Levit(
        **OPTIONS, embed_dim=(32, 48), key_dim=8, depth=(1, 1), num_heads=(2, 2), stem_type="s8"
    ),
}


def make_batch(tile_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return tiles, their classes, and the `(N, 2)` row and column of each one's deciding cell."""
    cells_per_side = TILE_SIZE // CELL_SIZE
    y = torch.arange(tile_count) % 2
    signal = torch.zeros(tile_count, 3, cells_per_side, cells_per_side)
    cells, distractors = torch.randint(cells_per_side, (2, tile_count, 2))
    signal[range(tile_count), 0, *cells.T] = y.float()
    signal[range(tile_count), 1, *distractors.T] = 1
    x = nn.functional.interpolate(signal, scale_factor=CELL_SIZE)
    return x + 0.1 * torch.randn_like(x), y, cells


def train_network(name: str, seed: int) -> nn.Module:
    """Return the network `name` of `NETWORKS`, trained and in eval mode."""
    torch.manual_seed(seed)
    net = NETWORKS[name]()
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(50):
        x, y, _ = make_batch(16)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net.eval()


def compute_hit_rate(maps: np.ndarray, cells: Tensor) -> float:
    """Return the fraction of `(N, H, W)` `maps` whose maximum lies in their cell."""
    peaks = np.stack(np.divmod(maps.reshape(len(maps), -1).argmax(1), TILE_SIZE), 1)
    return float((peaks // CELL_SIZE == cells.numpy()).all(1).mean())


def measure_hit_rates(net: nn.Module) -> tuple[float, float]:
    """Return the hit rates of irfail's maps and of Grad-CAM++, on new positive tiles."""
    x, _, cells = (tensor[1::2] for tensor in make_batch(128))
    hit_rate = compute_hit_rate(irfail.saliency(net, x, 1), cells)
    target = find_saliency_target(net, x)
    assert target is not None
    name, layout = list(target.layouts.items())[-1]
    with GradCAMPlusPlus(net, [net.get_submodule(name)], layout) as grad_cam:
        return hit_rate, compute_hit_rate(grad_cam(x, [ClassifierOutputTarget(1)] * len(x)), cells)


if __name__ == "__main__":
    for network_name in NETWORKS:
        rates = np.array([measure_hit_rates(train_network(network_name, seed)) for seed in SEEDS])
        percentages = (100 * rates).round().astype(int)
        print(f"{network_name:22} irfail {percentages[:, 0]}  Grad-CAM++ {percentages[:, 1]}")
