"""The six architectures, each from feature maps of shape (batch, rows, frames) to logits.

Attribute names and positions in a `Sequential` are keys of the stored weights. The order in which
layers are created determines their initial weights for a seed.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

type KernelSize = int | tuple[int, int]

ATTENTION_HEAD_COUNT = 4
HEAD_HIDDEN_SIZE = 128


class AddChannelAxis(nn.Module):
    """Turns feature maps into images with one channel."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps[:, None]


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: KernelSize, stride: int = 1
) -> nn.Sequential:
    height, width = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
    padding = (height // 2, width // 2)
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
    )


def _build_head(in_features: int, class_count: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(in_features, HEAD_HIDDEN_SIZE),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(HEAD_HIDDEN_SIZE, class_count),
    )


class PatchEncoder(nn.Module):
    """A transformer on patches of a map, with trained position embeddings and mean pooling."""

    def __init__(
        self, map_shape: tuple[int, int], patch_shape: tuple[int, int], width: int, layer_count: int
    ) -> None:
        super().__init__()
        row_count, frame_count = map_shape
        patch_rows, patch_frames = patch_shape
        self.embed = nn.Sequential(
            AddChannelAxis(),
            nn.ZeroPad2d((0, -frame_count % patch_frames, 0, -row_count % patch_rows)),
            nn.Conv2d(1, width, patch_shape, stride=patch_shape),
        )
        patch_count = math.ceil(row_count / patch_rows) * math.ceil(frame_count / patch_frames)
        self.positions = nn.Parameter(0.2 * torch.randn(patch_count, width))
        layers = [
            nn.TransformerEncoderLayer(
                width,
                ATTENTION_HEAD_COUNT,
                dim_feedforward=2 * width,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(layer_count)
        ]
        self.blocks = nn.Sequential(*layers, nn.LayerNorm(width))

    def forward(self, feature_maps: Tensor) -> Tensor:
        patches = self.embed(feature_maps).flatten(2).mT
        return self.blocks(patches + self.positions).mean(dim=1)


CNN1D_CHANNELS = (32, 64, 128, 256, 512)
CNN1D_DROPOUT = 0.2


def _build_cnn1d(row_count: int, _frame_count: int, class_count: int) -> nn.Module:
    channel_pairs = itertools.pairwise((row_count, *CNN1D_CHANNELS))
    blocks = [
        nn.Sequential(
            nn.Conv1d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm1d(out_channels),
            nn.ReLU(),
            nn.Dropout1d(CNN1D_DROPOUT) if index % 2 else nn.Identity(),
        )
        for index, (in_channels, out_channels) in enumerate(channel_pairs)
    ]
    head = _build_head(CNN1D_CHANNELS[-1], class_count, CNN1D_DROPOUT)
    return nn.Sequential(*blocks, nn.AdaptiveMaxPool1d(1), head)


CNN2D_BRANCH_KERNELS = ((11, 1), (1, 7), (3, 3))  # along frequency, along time, and along both
CNN2D_BRANCH_CHANNELS = 16
CNN2D_CHANNELS = (64, 96, 128, 128)
CNN2D_DROPOUT = 0.1


class Cnn2d(nn.Module):
    """Parallel convolutions with three kernel shapes, followed by four strided blocks."""

    def __init__(self, _row_count: int, _frame_count: int, class_count: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            _build_cnn2d_block(1, CNN2D_BRANCH_CHANNELS, kernel_size)
            for kernel_size in CNN2D_BRANCH_KERNELS
        )
        channel_counts = (CNN2D_BRANCH_CHANNELS * len(CNN2D_BRANCH_KERNELS), *CNN2D_CHANNELS)
        blocks = [
            _build_cnn2d_block(in_channels, out_channels, 3)
            for in_channels, out_channels in itertools.pairwise(channel_counts)
        ]
        head = _build_head(CNN2D_CHANNELS[-1], class_count, CNN2D_DROPOUT)
        self.trunk = nn.Sequential(*blocks, nn.AdaptiveMaxPool2d(1), head)

    def forward(self, feature_maps: Tensor) -> Tensor:
        branch_outputs = [branch(feature_maps[:, None]) for branch in self.branches]
        return self.trunk(torch.cat(branch_outputs, dim=1))


def _build_cnn2d_block(in_channels: int, out_channels: int, kernel_size: KernelSize) -> nn.Module:
    return nn.Sequential(
        _build_conv_norm(in_channels, out_channels, kernel_size, stride=2),
        nn.ReLU(),
        nn.Dropout2d(CNN2D_DROPOUT),
    )


RESNET_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, block count, stride
RESNET_EXPANSION = 4


class Bottleneck(nn.Module):
    """A residual block of ResNet-50."""

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        out_channels = RESNET_EXPANSION * width
        expansion = _build_conv_norm(width, out_channels, 1)
        # With a zero batch-norm scale the block starts as the identity, so a few epochs suffice.
        nn.init.zeros_(expansion.get_parameter("1.weight"))
        self.residual = nn.Sequential(
            _build_conv_norm(in_channels, width, 1),
            nn.ReLU(),
            _build_conv_norm(width, width, 3, stride),
            nn.ReLU(),
            expansion,
        )
        self.skip: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.skip = _build_conv_norm(in_channels, out_channels, 1, stride)

    def forward(self, states: Tensor) -> Tensor:
        return (self.skip(states) + self.residual(states)).relu_()


def _build_resnet50(_row_count: int, _frame_count: int, class_count: int) -> nn.Module:
    channel_count = 64
    layers = [
        AddChannelAxis(),
        _build_conv_norm(1, channel_count, 7, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(3, stride=2, padding=1),
    ]
    for width, block_count, first_stride in RESNET_STAGES:
        for block_index in range(block_count):
            stride = first_stride if block_index == 0 else 1
            layers.append(Bottleneck(channel_count, width, stride))
            channel_count = RESNET_EXPANSION * width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channel_count, class_count)
    )


VIT_PATCH_SHAPE = (16, 8)  # rows and frames
VIT_WIDTH = 128
VIT_LAYER_COUNT = 4
VIT_DROPOUT = 0.2


def _build_vit(row_count: int, frame_count: int, class_count: int) -> nn.Module:
    encoder = PatchEncoder((row_count, frame_count), VIT_PATCH_SHAPE, VIT_WIDTH, VIT_LAYER_COUNT)
    return nn.Sequential(encoder, _build_head(VIT_WIDTH, class_count, VIT_DROPOUT))


CTPF_PATCH_SHAPE = (32, 16)  # rows and frames
CTPF_BRANCH_WIDTH = 64
CTPF_DROPOUT = 0.5
CTPF_ROW_DOWNSAMPLING = 16  # of the convolutional branch


class Ctpf(nn.Module):
    """A convolutional branch (`local`) and a transformer branch (`whole`), with a shared head."""

    def __init__(self, row_count: int, frame_count: int, class_count: int) -> None:
        super().__init__()
        self.local = nn.Sequential(
            AddChannelAxis(),
            _build_conv_norm(1, 16, 5, stride=2),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            _build_conv_norm(16, 32, 3),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Conv2d(32, CTPF_BRANCH_WIDTH, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.whole = PatchEncoder(
            (row_count, frame_count), CTPF_PATCH_SHAPE, CTPF_BRANCH_WIDTH, layer_count=1
        )
        local_size = CTPF_BRANCH_WIDTH * math.ceil(row_count / CTPF_ROW_DOWNSAMPLING)
        self.head = _build_head(local_size + CTPF_BRANCH_WIDTH, class_count, CTPF_DROPOUT)

    def forward(self, feature_maps: Tensor) -> Tensor:
        # Pool over time only, because the frequency at which a pattern occurs indicates the age.
        local_features = self.local(feature_maps).mean(dim=-1).flatten(1)
        global_features = self.whole(feature_maps)
        return self.head(torch.cat([local_features, global_features], dim=1))


PCA_CNN_CHANNELS = (64, 128)
PCA_CNN_DROPOUT = 0.3


def _build_pca_cnn(row_count: int, _frame_count: int, class_count: int) -> nn.Module:
    hidden_channels, out_channels = PCA_CNN_CHANNELS
    return nn.Sequential(
        nn.Conv1d(row_count, hidden_channels, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(hidden_channels, out_channels, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.AdaptiveAvgPool1d(1),
        _build_head(out_channels, class_count, PCA_CNN_DROPOUT),
    )


# Each constructor takes the row count and frame count of a feature map, and the class count.
ARCHITECTURES: dict[str, Callable[[int, int, int], nn.Module]] = {
    "cnn1d": _build_cnn1d,
    "cnn2d": Cnn2d,
    "resnet50": _build_resnet50,
    "vit": _build_vit,
    "ctpf": Ctpf,
    "pca-cnn": _build_pca_cnn,
}
