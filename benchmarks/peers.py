"""The usual ways to do what the course does: published packages, or plain code where there is none."""

import importlib.util
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import metrics
import models
import wavelets
from lab import photos
from lab.cli.config import Settings
from lab.datasets import Sample
from lab.networks import pretrained
from lab.networks.inception import build_inception_resnet_v1


def compute_pywt_bands(image: np.ndarray, wavelet: str) -> np.ndarray:
    import pywt

    bands = [image]
    for level in range(3):
        splits = [pywt.swt2(band, wavelet, level=1, start_level=level)[0] for band in bands]
        bands = [band for low, details in splits for band in (low, *details)][0 if level else 1 :]
    return np.stack(bands)


def add_corners(points: np.ndarray, image: np.ndarray) -> np.ndarray:
    x, y = image.shape[1] - 1, image.shape[0] - 1
    return np.concatenate([points, [[0, 0], [x, 0], [x, y], [0, y]]])


def morph_with_opencv(a: np.ndarray, b: np.ndarray, points_a: np.ndarray, points_b: np.ndarray) -> np.ndarray:
    """Warp each triangle's bounding box from both images, and copy the triangle out of their blend."""
    import cv2
    from scipy.spatial import Delaunay

    cv: Any = cv2
    points_a, points_b, out = add_corners(points_a, a), add_corners(points_b, b), np.zeros_like(a)
    mean_points = (points_a + points_b) / 2
    for triangle in Delaunay(mean_points).simplices:
        x, y, w, h = cv.boundingRect(mean_points[triangle].round().astype(np.int32))
        target = (mean_points[triangle] - (x, y)).astype(np.float32)
        warped = [
            cv.warpAffine(
                image,
                cv.getAffineTransform(points[triangle].astype(np.float32), target),
                (w, h),
                borderMode=cv.BORDER_REPLICATE,
            )
            for image, points in ((a, points_a), (b, points_b))
        ]
        mask = cv.fillConvexPoly(np.zeros((h, w), np.uint8), target.round().astype(np.int32), 1)
        cv.copyTo(cv.addWeighted(warped[0], 0.5, warped[1], 0.5, 0), mask, out[y : y + h, x : x + w])
    return out


def compute_sklearn_rates(bona_fide: np.ndarray, morph: np.ndarray) -> list[float]:
    from sklearn.metrics import auc, roc_curve

    labels = np.repeat([0, 1], [len(bona_fide), len(morph)])
    bpcer, true_positive_rate, _ = roc_curve(labels, np.concatenate([bona_fide, morph]), drop_intermediate=False)
    apcer = 1 - true_positive_rate
    index = np.abs(apcer - bpcer).argmin()
    points = [bpcer[apcer <= t + 1e-12].min() for t in metrics.APCER_TARGETS]
    return [
        (apcer[index] + bpcer[index]) / 2,
        auc(bpcer, true_positive_rate),
        *points,
        *(apcer[bpcer <= t].min() for t in metrics.BPCER_TARGETS),
    ]


class PlainPWMAD(models.Network):
    """PW-MAD as it is usually written, on torchvision's blocks where those are installed."""

    def __init__(self) -> None:
        super().__init__()
        self.features = models.PWMAD().features
        if importlib.util.find_spec("torchvision"):
            import torchvision

            self.features = torchvision.models.densenet121().features[:8]
        self.pixel, self.head = nn.Conv2d(256, 1, 1), nn.Linear(196, 1)

    def compute_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        pixel_logits = self.pixel(self.features(models.normalize_images(images, False)))
        return pixel_logits, self.head(F.adaptive_avg_pool2d(pixel_logits.sigmoid(), 14).flatten(1))[:, 0]

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(images)[1]

    def loss(self, images: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return models.pixel_wise_loss(*self.compute_logits(images), labels, weights)


class PlainWavelet(models.Network):
    """Aghdaie's network on 48 sub-bands that the loader has computed, with Eq. 2 as the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = build_inception_resnet_v1()
        self.backbone.get_submodule("conv2d_1a").conv, self.head = nn.Conv2d(48, 32, 3, 2, bias=False), models.ArcFace()

    def forward(self, bands: Tensor) -> Tensor:
        return self.head(self.backbone(bands)).diff()[:, 0]

    def loss(self, bands: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        loss = F.cross_entropy(models.arcface_logits(self.head(self.backbone(bands)), labels), labels, weights)
        return loss + 0.003 * models.group_lasso(self.backbone.get_parameter("conv2d_1a.conv.weight"))


class FileDataset(torch.utils.data.Dataset):
    """Decode, crop and transform an image each time that it is asked for."""

    def __init__(self, samples: list[Sample], size: int, bands: bool) -> None:
        self.samples, self.framing, self.bands = samples, photos.Framing(size), bands

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = photos.to_tensor(self.framing.load_crop(self.samples[index].path)[0]).contiguous()
        if self.bands:
            gray = wavelets.grey(image[None])
            has_pywt = importlib.util.find_spec("pywt")
            image = (
                torch.from_numpy(compute_pywt_bands(gray[0, 0].numpy(), "haar"))
                if has_pywt
                else wavelets.subbands(gray)[0]
            )
        return image, self.samples[index].label


def train_plainly(samples: list[Sample], settings: Settings) -> Iterator[tuple[float, float]]:
    """The paper's loss and optimizer in float32. Yield each epoch's seconds and validation D-EER, without end."""
    torch.manual_seed(settings.seed)
    device, is_pwmad = settings.device, settings.mode == "pwmad"
    model = PlainPWMAD() if is_pwmad else PlainWavelet()
    if is_pwmad:
        pretrained.load_backbone(model.get_submodule("features"), settings.init, "pwmad")
    optimizer = torch.optim.Adam(model.to(device).parameters(), 1e-4 if is_pwmad else 1e-3)
    worker_count = 0 if device == "cpu" else os.cpu_count() or 1
    train, dev = (
        torch.utils.data.DataLoader(
            FileDataset([sample for sample in samples if sample.split == split], settings.size, not is_pwmad),
            settings.batch_size,
            shuffle=split == "train",
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
        )
        for split in ("train", "dev")
    )
    weights = models.class_weights(torch.tensor([sample.label for sample in samples])).to(device)
    while True:
        start_time = time.perf_counter()
        for images, labels in train:
            optimizer.zero_grad()
            model.train().loss(images.to(device), labels.to(device), weights).backward()
            optimizer.step()
        with torch.no_grad():
            outputs = [(model.eval()(images.to(device)).cpu(), labels) for images, labels in dev]
        scores, labels = map(torch.cat, zip(*outputs, strict=True))
        yield time.perf_counter() - start_time, metrics.d_eer(scores[labels == 0], scores[labels == 1])


def build_mtcnn_predictor() -> Callable[[Path], list[float]]:
    from facenet_pytorch import MTCNN

    # The weights inside that package are older than torch 1.6, and open only as full pickles.
    with mock.patch("torch.load", partial(torch.load, weights_only=False)):
        finder, model = MTCNN(image_size=224, post_process=False), PlainPWMAD().eval()

    @torch.no_grad()
    def predict_directory(directory: Path) -> list[float]:
        return [model(finder(Image.open(path))[None] / 255).item() for path in sorted(directory.glob("*.jpg"))]

    return predict_directory
