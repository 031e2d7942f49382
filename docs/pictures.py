"""Redraw every picture in docs/img, and lab/morph.png, from the code: python -m docs.pictures [FRLL_MORPHS_DIRECTORY]

The first time, it trains two wavelet detectors on the London set into runs/pictures: about ten minutes.
tools.jpg is drawn only if the directory is given.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import metrics
import models
import morph
import wavelets
from docs.experiments import run_once
from lab import checkpoints, figures, making, photos
from lab.data import builtin, loader, sources
from lab.detector import Detector
from lab.figures import RED, create_figure, draw_image

IMG, RUNS = Path(__file__).with_name("img"), Path("runs/pictures")
SUBJECTS = "001", "009"  # both in the test split, so no network below has seen them


def draw_morphing(
    frames: list[tuple[Image.Image, np.ndarray]], images: dict[str, Image.Image], points: np.ndarray
) -> None:
    (a, points_a), (b, points_b) = frames
    triangles = morph.triangulate(points, *a.size)[1]
    with create_figure(IMG / "warp.jpg", 9, 2.6, columns=5) as row:
        draw_image(row[0], a, "first face, with the triangles")
        vertices = np.concatenate([points_a, morph.triangulate(points, *a.size)[0][-4:]])
        row[0].triplot(*vertices.T, triangles, color="white", linewidth=0.3, scalex=False, scaley=False)
        for axes, face, own, title in ((row[1], a, points_a, "first"), (row[3], b, points_b, "second")):
            flow = morph.compute_flow_field(points, own - points, *a.size)
            draw_image(
                axes, photos.to_image(morph.warp(photos.to_tensor(face)[None], flow[None])[0]), f"{title} face, warped"
            )
        draw_image(row[2], images["whole"], "the blend")
        draw_image(row[4], b, "second face")
    x, y = map(int, morph.get_eye_centers(points)[0])
    with create_figure(IMG / "ghosts.jpg", 7, 4.4, rows=2, columns=3) as grid:
        for i, (title, image) in enumerate(
            {"bona fide": a, "whole-frame": images["whole"], "spliced": images["spliced"]}.items()
        ):
            draw_image(grid[i], image.crop((x - 75, y - 95, x + 75, y + 45)), f"{title}: eye")
            draw_image(grid[3 + i], image.crop((x - 200, y - 100, x + 100, y + 180)), f"{title}: hair and ear")
    small = making.passport(images["spliced"], points, 100)[0]
    scans = morph.print_scan(photos.to_tensor(small).expand(3, -1, -1, -1), torch.Generator().manual_seed(2))
    with create_figure(IMG / "printscan.jpg", 8, 2.2, columns=4) as row:
        for i, image in enumerate([small, *map(photos.to_image, scans)]):
            draw_image(
                row[i],
                image.crop((85, 155, 195, 265)),
                f"simulated printer {i}" if i else "digital",
                interpolation="nearest",
            )


def draw_wavelet_tree(image: torch.Tensor) -> None:
    """Each row splits the framed band of the row above."""
    band, path = wavelets.grey(image)[0, 0].numpy(), ""
    with create_figure(IMG / "tree.jpg", 6.4, 5.2, rows=3, columns=4) as grid:
        for level, chosen in enumerate(("LH", "LL", "HL")):
            children = {}
            for axes, name in zip(grid[4 * level :], wavelets.SPLITS, strict=False):
                child = band
                for axis, letter in zip((1, 0), name, strict=True):
                    child = np.roll(child, -(2**level), axis) * (1 if letter == "L" else -1) + child
                children[name], limit = child, 3 * child[8:-8, 8:-8].std()
                dropped = level == 0 and name == "LL"
                draw_image(
                    axes,
                    child,
                    path + name + " (dropped)" * dropped,
                    cmap="gray",
                    **({} if dropped else {"vmin": -limit, "vmax": limit}),
                )
                axes.spines[:].set(visible=name == chosen and level < 2, color=RED, linewidth=2.5)
            band, path = children[chosen], f"{path}{chosen}."


def draw_arcface() -> None:
    angles = torch.linspace(0, torch.pi, 200)
    cosines, labels = torch.stack([angles.cos(), -angles.cos()], dim=1), torch.zeros(200, dtype=torch.long)
    with create_figure(IMG / "arcface.png", 7.4, 2.9, columns=2) as (left, right):
        for m in (0, 0.5):
            logits = models.arcface_logits(cosines, labels, margin=m)
            left.plot(angles.rad2deg().numpy(), logits[:, 0].numpy(), label=f"margin {m}")
            right.plot(
                angles.rad2deg().numpy(), torch.nn.functional.cross_entropy(logits, labels, reduction="none").numpy()
            )
        left.set(xlabel="angle to the true class (degrees)", title="The true class's logit")
        right.set(
            xlabel="angle to the true class (degrees)",
            title="The loss, with the classes opposite each other",
            xlim=(50, 110),
            ylim=(-2, 60),
        )
        left.legend()


def draw_histograms(directory: Path) -> None:
    rows = list(csv.DictReader((directory / "scores-jpeg.csv").read_text().splitlines()))
    bona_fide, attack = (
        np.array([float(row["score"]) for row in rows if row["label"] == label]) for label in ("bonafide", "attack")
    )
    with create_figure(IMG / "scores.png", 8, 3.6, columns=2) as (left, right):
        bins = np.histogram_bin_edges(np.append(bona_fide, attack), 24)
        left.hist(bona_fide, bins, alpha=0.6, label="bona fide")
        left.hist(attack, bins, alpha=0.6, label="morphs")
        left.axvline(metrics.eer_threshold(bona_fide, attack), color=RED, label="D-EER threshold")
        left.set(xlabel="score", ylabel="images", title="The shipped detector: London test subjects, JPEG quality 40")
        left.legend()
        figures.draw_det_curves(right, {"the same scores": (bona_fide, attack)})


def draw_pitfalls() -> None:
    """Three simulations, with random numbers for images."""
    rng = np.random.default_rng(0)
    with create_figure(IMG / "pitfalls.png", 9, 2.8, columns=3) as (leak, shortcut, tuning):
        leak.set(title="Leakage: score by distance to the known photos", xlabel="simulated score")
        known = rng.normal(size=(200, 32))
        sets = {
            "known people": known,
            "their morphs": (known + np.roll(known, 1, axis=0)) / 2**0.5,
            "strangers": rng.normal(size=known.shape),
        }
        for name, faces in sets.items():
            photo = faces + rng.normal(0, 0.3, faces.shape)
            leak.hist(
                np.linalg.norm(photo[:, None] - known, axis=2).min(axis=1), np.linspace(0, 8, 50), alpha=0.6, label=name
            )
        leak.legend(loc="upper right")
        shortcut.set(title="Shortcut: score by softness", xlabel="simulated score")
        for name, blur in (("bona fide", 0), ("morphs", 4), ("bona fide, cheap camera", 5)):
            shortcut.hist(rng.normal(blur, 1, 200), np.linspace(-4, 9, 50), alpha=0.6, label=name)
        shortcut.set_ylim(0, 45)
        shortcut.legend(loc="upper left")
        tries = [100 * metrics.d_eer(rng.random(20), rng.random(20)) for _ in range(100)]
        tuning.plot(tries, ".", color=figures.GREY, label="one guessing detector")
        tuning.plot(np.minimum.accumulate(tries), color=RED, label="the best so far")
        tuning.set(title="Tuning on the test set", xlabel="tries", ylabel="test D-EER (%)", ylim=(0, 75))
        tuning.legend(loc="lower left")


@torch.no_grad()
def draw_attention_maps(model: models.WaveletDetector, face: Image.Image) -> None:
    image, inputs = photos.to_tensor(face)[None], {}
    for name, block in model.attention.items():
        block.register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given[0]}))
    maps = {name: heat[0].numpy() for name, heat in model.compute_heat_maps(image).items()}
    cbam, heads = model.attention["cbam@conv2d_3b"], model.attention["self@conv2d_4b"]
    gate = cbam.spatial_gate(cbam.channel_gate(inputs["cbam@conv2d_3b"]) * inputs["cbam@conv2d_3b"])[0, 0]  # type: ignore[operator]
    attention_norms = heads.attend(inputs["self@conv2d_4b"])[0].norm(dim=0)  # type: ignore[operator]
    stretched = [((x - x.min()) / (x.max() - x.min())).numpy() for x in (gate, attention_norms)]
    panels = {"Att. I: spatial gate": stretched[0], "Att. II: weights": maps["soft@conv2d_4b"],
              "Att. III: output strength": stretched[1], "Grad-CAM": maps["Grad-CAM"]}  # fmt: skip
    figures.explanation(face, panels, "a morph", IMG / "attention.jpg")


def draw_evidence_by_tool(frll: str, background: Image.Image) -> None:
    """The mean pixel map of each class, over one London face: the FRLL morphs may not be redistributed."""
    detector, samples = Detector.load(), sources.read_dataset(frll, "london") + sources.read_dataset("london", None)
    titles = {"": "bona fide", "opencv": "OpenCV", "webmorph": "WebMorph", "stylegan": "StyleGAN"}
    with create_figure(IMG / "tools.jpg", 8, 2.25, columns=4) as row:
        for axes, (attack, title) in zip(row, titles.items(), strict=True):
            subset = [sample for sample in samples if sample.attack == attack][::3]
            crops = loader.CropDataset(subset, detector.checkpoint.framing, ["digital"], detector.device)
            maps = loader.map_batches(lambda x: detector.checkpoint.model.compute_heat_maps(x)["pixel map"], crops)
            figures.draw_heat_map(axes, background, maps.mean(dim=0).cpu().numpy(), f"{title}: mean of {len(crops)}")


def main(frll: str | None = None) -> None:
    london, shipped = builtin.locate_dataset("london")[0], checkpoints.load(checkpoints.SHIPPED)
    frames = [making.passport(*photos.read_face(london / f"neutral_front/{person}_03.jpg"), 190) for person in SUBJECTS]
    images, points = making.both_kinds(frames[0][0], frames[1][0], frames[0][1], frames[1][1], 0.5)
    draw_morphing(frames, images, points)
    crops = {
        "bona fide": shipped.framing.crop_face(*frames[0], 224)[0],
        "second": shipped.framing.crop_face(*frames[1], 224)[0],
    }
    crops |= {kind: shipped.framing.crop_face(image, points, 224)[0] for kind, image in images.items()}
    tensors = {name: photos.to_tensor(crop)[None] for name, crop in crops.items()}
    heat = {name: shipped.model.compute_heat_maps(x)["pixel map"][0].numpy() for name, x in tensors.items()}
    with create_figure(IMG / "hero.jpg", 8, 2.25, columns=4) as row:
        for axes, name, title in zip(
            row, ("bona fide", "second", "spliced"), ("one person", "another", "their morph"), strict=False
        ):
            draw_image(axes, crops[name], title)
        figures.draw_heat_map(row[3], crops["spliced"], heat["spliced"], "where PW-MAD sees a morph")
    with create_figure(IMG / "pixels.jpg", 7, 2.55, columns=3) as row:
        for axes, name in zip(row, ("bona fide", "whole", "spliced"), strict=True):
            title = f"{name}: score {shipped.model(tensors[name]).item():+.1f}"
            figures.draw_heat_map(axes, crops[name], heat[name], title, "nearest")
    # For the Grad-CAM assignment: the detector's crop, with 16 pixels to spare on every side.
    gap, level = 224 * shipped.framing.eye_gap, 224 * shipped.framing.eye_level
    morph.align_face(images["spliced"], points, (256, 256), gap, level + 16)[0].save(
        checkpoints.SHIPPED.with_name("morph.png")
    )
    if frll:
        draw_evidence_by_tool(frll, crops["bona fide"])
    draw_wavelet_tree(tensors["whole"])
    draw_arcface()
    draw_pitfalls()
    run_once(RUNS / "evaluate", "--mode evaluate --data london --test-on digital,jpeg")
    draw_histograms(RUNS / "evaluate")

    run_once(select := RUNS / "select", "--mode select --data london")
    bands = checkpoints.load(select).model.get_config()["bands"]
    figures.plot_band_grid(tensors["whole"], "haar", bands, IMG / "bands.jpg")
    Image.open(select / "band_norms.png").save(IMG / "lasso.png")
    blocks = "cbam@conv2d_3b,soft@conv2d_4b,self@conv2d_4b"
    keep_blocks = "--recipe paper --lr 2e-4 --schedule cycle --fresh 256"  # the default may discard them
    run_once(
        RUNS / "attention", f"--mode attention --checkpoint {select} --attention {blocks} --epochs 1 {keep_blocks}"
    )
    model = checkpoints.load(RUNS / "attention").model
    assert isinstance(model, models.WaveletDetector)
    draw_attention_maps(model, crops["whole"])


if __name__ == "__main__":
    main(*sys.argv[1:])
