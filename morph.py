"""Lesson 2: from two faces to an attack.

Averaging two portraits gives four eyes. A morph first warps both faces to one shape:

    1. average their landmarks (eye corners, nose tip, jaw line, ...);
    2. join the averaged landmarks into triangles;
    3. warp each face, triangle by triangle, to that shape;
    4. blend the two.

Whatever has no landmark (hair, pores, the rim of the iris) still does not line up. It appears
twice at half strength, as a *ghost*. Detectors rely on ghosts, so you will also learn how an
attacker hides them (splicing, printing and scanning, adversarial noise), and how to make a new morph
for every training patch.

Images are tensors (3, H, W) with values from 0 to 1. Points are arrays (N, 2) of (x, y), in
pixels, with (0, 0) at the center of the top left pixel.

>>> black, white = torch.zeros(3, 8, 8), torch.ones(3, 8, 8)
>>> image, points = morph(black, white, np.array([[2.0, 2.0]]), np.array([[6.0, 2.0]]), alpha=0.25)
>>> image.mean().item(), points.tolist()
(0.25, [[3.0, 2.0]])
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

# ---- Align: move the eyes to fixed positions -----------------------------------------------------

# Which landmarks to average for each eye, by the number of points in the scheme.
EYE_INDICES = {68: (range(36, 42), range(42, 48)), 189: ([0], [1])}


def get_eye_centers(points: np.ndarray) -> np.ndarray:
    """(2, 2): the eye on the left of the picture, then the one on the right."""
    if len(points) not in EYE_INDICES:
        raise ValueError(f"expected 68 or 189 landmarks, got {len(points)}")
    return np.stack([points[list(eye)].mean(axis=0) for eye in EYE_INDICES[len(points)]])


def get_eye_distance(points: np.ndarray) -> float:
    """Pixels between the eyes: the usual measure of a face's size."""
    return math.dist(*get_eye_centers(points))


def align_face(
    photo: Image.Image, points: np.ndarray, size: tuple[int, int], eye_gap: float, eye_level: float
) -> tuple[Image.Image, np.ndarray]:
    """Rotate, scale and crop to `size` (width, height); return the image and the transformed points.

    The eyes end up centered, `eye_gap` pixels apart and `eye_level` pixels below the top edge.
    """
    # As complex numbers x + iy, a rotation with scaling is one multiplication: photo = zoom * crop + shift.
    # Pillow measures from the corner of a pixel, hence the halves.
    left, right = (get_eye_centers(points) + 0.5) @ [1, 1j]
    zoom = (right - left) / eye_gap
    shift = (left + right) / 2 - zoom * complex(size[0] / 2, eye_level)
    # An affine transform only interpolates: made to shrink, it would skip pixels and turn fine
    # texture into noise. So rotate at the photo's own scale, and let `resize` do the shrinking.
    rotation, extent = zoom / abs(zoom), (size[0] * abs(zoom), size[1] * abs(zoom))
    upright = photo.transform(
        (math.ceil(extent[0]), math.ceil(extent[1])),
        Image.Transform.AFFINE,
        (rotation.real, -rotation.imag, shift.real, rotation.imag, rotation.real, shift.imag),
        Image.Resampling.BICUBIC,
        fillcolor="gray",
    )
    transformed = ((points + 0.5) @ [1, 1j] - shift) / zoom
    crop = upright.resize(size, Image.Resampling.LANCZOS, box=(0, 0, *extent))
    return crop, np.stack([transformed.real, transformed.imag], axis=1) - 0.5


# ---- Triangulate ----------------------------------------------------------------------------


def triangulate(points: np.ndarray, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Delaunay triangles over the points and four corners just outside the frame.

    Returns the vertices (N + 4, 2), corners last, and the triangles (T, 3) as rows of that array.
    No vertex lies inside any triangle's circumcircle, which avoids slivers as far as possible.

    Bowyer and Watson's method: start with the frame cut in two. Add one point at a time: delete
    each triangle whose circle contains it, and join it to the boundary of the cavity.
    """
    x0, y0 = np.floor(points.min(axis=0, initial=0)) - 1
    x1, y1 = np.ceil(np.maximum(points.max(axis=0, initial=0), (width - 1, height - 1))) + 1
    vertices = np.concatenate([points, [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]])
    # Landmarks are often collinear, repeated, or on one circle, and then a rounding error in
    # "is it inside?" tears the mesh. Python's integers are exact, so count in 1/64 pixels.
    fixed_points = np.rint(vertices * 64).astype(np.int64).tolist()

    def compute_circumcircle(i: int, j: int, k: int) -> tuple[int, int, int, int]:
        """(a, b, c, d) such that a (x^2 + y^2) + b x + c y + d < 0 inside the circumcircle."""
        (px, py), (qx, qy), (rx, ry) = fixed_points[i], fixed_points[j], fixed_points[k]
        ux, uy, vx, vy = qx - px, qy - py, rx - px, ry - py
        p2 = px * px + py * py
        u2, v2 = qx * qx + qy * qy - p2, rx * rx + ry * ry - p2
        a, b, c = ux * vy - uy * vx, uy * v2 - vy * u2, vx * u2 - ux * v2  # Cramer's rule
        return a, b, c, -(a * p2 + b * px + c * py)

    n = len(points)
    mesh = {t: compute_circumcircle(*t) for t in [(n, n + 1, n + 2), (n, n + 2, n + 3)]}
    for index, (x, y) in enumerate(fixed_points[:n]):
        r2 = x * x + y * y
        # A repeated point is *on* circles, never inside one, so it changes nothing.
        cavity = [t for t, (a, b, c, d) in mesh.items() if a * r2 + b * x + c * y + d < 0]
        edges = {edge for i, j, k in cavity for edge in ((i, j), (j, k), (k, i))}
        for triangle in cavity:
            del mesh[triangle]
        for i, j in edges:
            if (j, i) not in edges:  # an inner edge occurs in both directions, a boundary edge in one
                mesh[i, j, index] = compute_circumcircle(i, j, index)
    return vertices, np.array(list(mesh))


# ---- Warp and blend -------------------------------------------------------------------------


def compute_flow_field(points: np.ndarray, displacements: np.ndarray, width: int, height: int) -> Tensor:
    """Spread the landmarks' displacements (N, 2) to all pixels, (H, W, 2): affine in each triangle.

    The textbook way solves for one affine matrix a triangle and asks each pixel which triangle it
    is in. But an affine map is linear along any straight line. So interpolate along each edge to
    where it crosses a row of pixels, and then along the row from one crossing to the next.
    """
    vertices, triangles = triangulate(points, width, height)
    x, y = vertices.T
    displacement = np.append(displacements @ [1, 1j], np.zeros(4))  # as dx + i dy; the corners are fixed

    start, end = triangles.ravel(), np.roll(triangles, 1, axis=1).ravel()  # (3T,): every edge
    top, bottom = np.where(y[start] < y[end], [start, end], [end, start])
    top, bottom = np.divmod(np.unique(top * len(x) + bottom), len(x))  # shared edges just once
    rows = np.arange(height)[:, None]
    row, edge = np.nonzero((y[top] <= rows) & (rows < y[bottom]))  # (K,): all the crossings
    top, bottom = top[edge], bottom[edge]
    fraction = (row - y[top]) / (y[bottom] - y[top])  # 0 at the top of the edge, 1 at the bottom
    cross_x = x[top] + fraction * (x[bottom] - x[top])
    cross_displacement = displacement[top] + fraction * (displacement[bottom] - displacement[top])

    # Lay the rows end to end, and a single call interpolates them all.
    stride = np.ptp(x) + 1
    position = row * stride + cross_x
    order = np.argsort(position)
    field = np.interp(rows * stride + np.arange(width), position[order], cross_displacement[order])
    # With dx and dy each contiguous in memory, torch vectorizes whatever reads them.
    return torch.from_numpy(np.stack([field.real, field.imag], dtype=np.float32)).permute(1, 2, 0)


def warp(images: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """Resample `images`: the output at (x, y) is the input at (x, y) + flow[b, y, x].

    This is a *backward* warp: each output pixel reads its color. Moving the input pixels forward would
    leave holes wherever the image stretches. Positions outside the image take the nearest border pixel.

    `F.grid_sample` does the reading. Its coordinates run from -1 at one edge of the image to +1 at the
    other: with `align_corners=False`, pixel x is at (2x + 1) / W - 1.

    Args:
        images: (B, C, H, W).
        flow: (B, H, W, 2), in pixels, x first.
        mode: the interpolation, as `F.grid_sample` names it.

    Returns:
        warped: (B, C, H, W).
    """
    height, width = images.shape[-2:]
    x, y = ((2 * torch.arange(size, device=images.device) + 1) / size - 1 for size in (width, height))
    # grid = (2 (x + flow) + 1) / W - 1, in place: on a large image, each temporary costs as much as the sampling.
    grid = flow.to(images.dtype, copy=True)  # (B, H, W, 2)
    grid[..., 0].mul_(2 / width).add_(x)
    grid[..., 1].mul_(2 / height).add_(y[:, None])
    return F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def morph(
    a: Tensor,
    b: Tensor,
    points_a: np.ndarray,
    points_b: np.ndarray,
    alpha: float = 0.5,
    mask: Tensor | None = None,
    mode: str = "bilinear",
) -> tuple[Tensor, np.ndarray]:
    """Morph two faces. Each is warped by a `compute_flow_field` from the *morph's* landmarks to its own.

    Args:
        a, b: images (3, H, W) of one size.
        points_a, points_b: their landmarks (N, 2).
        alpha: b's weight in both shape and color. The whole-frame morph is a at 0, and b at 1.
        mask: (H, W). If given, the blend is spliced into the warped a.
        mode: passed to `warp`.

    Returns:
        image: the morph (3, H, W), clamped to 0..1.
        points: its landmarks (N, 2).
    """
    if a.shape != b.shape or points_a.shape != points_b.shape:
        raise ValueError("both faces need the same image size and the same landmark scheme")
    points = (1 - alpha) * points_a + alpha * points_b
    # Each landmark of the morph lies on the line from a's to b's. Go back by `alpha` of that line to
    # find it in a, and forward by 1 - alpha to find it in b: one field serves both warps.
    a_to_b = compute_flow_field(points, points_b - points_a, a.shape[2], a.shape[1]).to(a.device)
    warped_a = warp(a[None], -alpha * a_to_b[None], mode)[0]
    warped_b = warp(b[None], (1 - alpha) * a_to_b[None], mode)[0]
    blend = torch.lerp(warped_a, warped_b, alpha)  # (1 - alpha) * warped_a + alpha * warped_b
    if mask is not None:
        blend = splice(blend, warped_a, mask)
    return blend.clamp_(0, 1), points


# ---- Hide the artifacts ---------------------------------------------------------------------


def compute_face_mask(x: Tensor, y: Tensor, scale: float | Tensor = 1.0, feather: float | Tensor = 0.2) -> Tensor:
    """1 on the eyes, nose and mouth, fading to 0 before the hair, ears and jaw.

    `x` and `y` are *face coordinates*: in eye distances, from the point between the eyes.
    """
    radius = torch.hypot(x, (y - 0.45) / 1.25) / scale  # 1 on an ellipse
    return ((1 - radius) / feather).clamp(0, 1)


def make_face_mask(eyes: np.ndarray, width: int, height: int) -> Tensor:
    """`compute_face_mask` for each pixel (H, W) of an image with `eyes` (2, 2)."""
    left, right = eyes @ [1, 1j]
    pixels = torch.complex(torch.arange(width)[None].float(), torch.arange(height)[:, None].float())
    face = (pixels - complex(left + right) / 2) / complex(right - left)
    return compute_face_mask(face.real, face.imag)


def splice(face: Tensor, host: Tensor, mask: Tensor) -> Tensor:
    """Paste `face` into `host`, weighted by `mask`.

    The strongest ghosts are in the hair, ears and collar, so a careful attacker takes all of those
    from one subject. First each color channel of `face` is shifted so that its mask-weighted
    mean equals the host's. Otherwise the change in skin tone would reveal the seam.

    Args:
        face, host: (3, H, W), or batches (B, 3, H, W).
        mask: (H, W), or (B, 1, H, W). It is 1 on the face. If it is all zero, the result is `host`.

    Returns:
        spliced: of the shape of `host`.
    """
    area = mask.sum(dim=(-2, -1), keepdim=True).clamp(min=1e-6)
    color_shift = ((host - face) * mask).sum(dim=(-2, -1), keepdim=True) / area
    return torch.lerp(host, face + color_shift, mask)


def gaussian_blur(images: Tensor, sigma: Tensor, radius: int = 4) -> Tensor:
    """Gaussian blur of images (B, C, H, W), each with its own `sigma` (B,), in pixels."""
    batch, channels = images.shape[:2]
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    taps = torch.softmax(-0.5 * (offsets / sigma.view(-1, 1)) ** 2, dim=1)  # a Gaussian that sums to 1
    taps = taps.repeat_interleave(channels, dim=0)  # (B * C, 2 * radius + 1)
    planes = F.pad(images, (radius,) * 4, mode="replicate").flatten(0, 1)[None]
    planes = F.conv2d(planes, taps[:, None, None, :], groups=batch * channels)  # along x,
    planes = F.conv2d(planes, taps[:, None, :, None], groups=batch * channels)  # then along y
    return planes.reshape(images.shape)


def print_scan(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Simulate printing and scanning images (B, 3, H, W), each on its own random printer.

    Many countries take the passport photo on paper. That wipes out the finest traces of morphing
    and adds a texture of its own (Damer, section 4.1). Lengths here suit a passport photo scanned
    at 300 dpi, with about 100 pixels between the eyes. This is a model, and no substitute for a
    test on real scans.
    """
    batch, _, height, width = images.shape
    device = images.device

    def draw_uniform(low: float, high: float, channels: int = 1) -> Tensor:
        draw = torch.rand(batch, channels, 1, 1, generator=generator, device=device)
        return low + (high - low) * draw

    def draw_noise(channels: int) -> Tensor:
        return torch.randn(batch, channels, height, width, generator=generator, device=device)

    # 1. Tone and color. Cyan, magenta and yellow ink each take away one primary. Ink spreads in
    #    the paper and darkens the mid-tones ("dot gain"), and each absorbs a little of the others.
    ink = 1 - images.clamp(0, 1)
    ink = ink + draw_uniform(0, 0.3, 3) * ink * (1 - ink)
    ink = torch.lerp(ink, ink.mean(dim=1, keepdim=True), draw_uniform(0, 0.25))

    # 2. Texture. A halftone printer makes gray from a grid of dots, turned by 30 degrees from ink
    #    to ink; we keep the grid's fundamental wave, which is what outlasts the blur below. Photo
    #    paper has random grain instead. Both vanish on bare paper and in solid ink.
    angle = draw_uniform(0, math.pi) + torch.arange(3, device=device).view(3, 1, 1) * math.pi / 6
    x, y = torch.arange(width, device=device), torch.arange(height, device=device)[:, None]
    frequency = 2 * math.pi / draw_uniform(2.2, 3.0)
    dots = torch.cos(frequency * (x * angle.cos() + y * angle.sin()))
    dots = dots + torch.cos(frequency * (y * angle.cos() - x * angle.sin()))
    texture = torch.where(draw_uniform(0, 1) < 0.5, dots, 0.5 * draw_noise(3))
    ink = ink + draw_uniform(0.1, 0.3) * ink * (1 - ink) * texture

    # 3. Misregistration: the three inks never land exactly on top of each other.
    offset = draw_uniform(-0.4, 0.4, 6).view(batch * 3, 1, 1, 2).expand(-1, height, width, 2)
    ink = warp(ink.reshape(batch * 3, 1, height, width), offset).view_as(images)

    # 4. Optics. Paper is not white, ink is not black, and both paper and lens scatter the light.
    paper, black = draw_uniform(0.92, 1.0, 3), draw_uniform(0.02, 0.1)
    light = gaussian_blur(paper - (paper - black) * ink.clamp(0, 1), draw_uniform(0.5, 0.9))

    # 5. The scanner has its own tone curve, and a noisy sensor.
    return (light ** draw_uniform(0.85, 1.1) + draw_uniform(0.002, 0.012) * draw_noise(3)).clamp(0, 1)


def perturb(images: Tensor, score: Callable[[Tensor], Tensor], budget: float = 4 / 255, steps: int = 8) -> Tensor:
    """Lower a detector's score by changing no pixel more than `budget` (Aghdaie's Twin-Perturbed).

    This is training with the roles swapped: the weights are fixed and the image takes the
    gradient steps. Following only the *sign* of the gradient lets every pixel spend its whole budget.
    """
    adversarial = images
    for _ in range(steps):
        adversarial = adversarial.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(score(adversarial).sum(), adversarial)
        adversarial = adversarial - 2 * budget / steps * gradient.sign()
        adversarial = adversarial.clamp(images - budget, images + budget).clamp(0, 1)
    return adversarial.detach()


# ---- Online morphs: a new one in every training patch ------------------------------------------
#
# A stored set of morphs is memorized within a few epochs. `morph` is too slow to make a new one for every
# training image, and most of its work would be discarded, since we train on small patches. So reverse the
# order: choose where the patch's pixels lie first, and compute the morph only there, for a whole batch.


def sample_images(images: Tensor, positions: Tensor, mode: str = "bicubic") -> Tensor:
    """Read square `images` (B, C, H, H) at `positions` (B, S, S, 2), given as (x, y) in pixels."""
    grid = (2 * positions + 1) / images.shape[-1] - 1
    return F.grid_sample(images, grid, mode, padding_mode="reflection", align_corners=False)


def interpolate_displacements(points: Tensor, displacements: Tensor, positions: Tensor) -> Tensor:
    """Spread `displacements` (B, N, 2) from the landmarks `points` (B, N, 2) to `positions` (B, S, S, 2).

    Every face has its own triangulation, so `compute_flow_field` cannot be batched. A *radial basis function*
    needs no mesh: d(x) = mean + sum_i w_i |x - p_i|. Requiring d(p_j) = displacements[j] at all N landmarks is
    one linear system for the weights w. Subtracting the identity from its matrix lets d miss a landmark
    slightly, and keeps the system solvable when two landmarks coincide, as on closed lips.
    """
    mean = displacements.mean(dim=1, keepdim=True)
    system = torch.cdist(points, points) - torch.eye(points.shape[1], device=points.device)  # (B, N, N)
    weights = torch.linalg.solve_ex(system, displacements - mean).result  # (B, N, 2); unlike `solve`, no GPU sync
    # The field is smooth, so evaluate it at every fourth pixel and interpolate between those.
    size, coarse_size = positions.shape[1], positions.shape[1] // 4 + 1
    coarse = F.interpolate(positions.permute(0, 3, 1, 2), coarse_size, mode="bilinear", align_corners=True)
    field = (mean + torch.cdist(coarse.flatten(2).mT, points) @ weights).mT.view_as(coarse)  # (B, 2, s, s)
    return F.interpolate(field, size, mode="bilinear", align_corners=True).permute(0, 2, 3, 1)


def estimate_flow(fixed: Tensor, moving: Tensor) -> Tensor:
    """One Lucas-Kanade step: the small flow (B, S, S, 2) for which `warp(moving, flow)` best matches `fixed`.

    To first order, moving(x + u) = moving(x) + g . u, for the image gradient g. Least squares over a window
    gives a 2 x 2 system at each pixel: sum(g g^T) u = sum(g (fixed - moving)).
    """
    gray = torch.cat([fixed.mean(dim=1, keepdim=True), moving.mean(dim=1, keepdim=True)], dim=1)
    gray = F.avg_pool2d(gray, 2)  # (B, 2, S / 2, S / 2): cheaper, and the first order holds twice as far
    window = gray.new_full((len(gray),), 2.5)
    gray = gray - gaussian_blur(gray, window)  # match edges, whatever the skin tone
    g_y, g_x = torch.gradient(gray.mean(dim=1), dim=(1, 2))
    error = gray[:, 0] - gray[:, 1]
    products = torch.stack([g_x * g_x, g_x * g_y, g_y * g_y, g_x * error, g_y * error], dim=1)
    xx, xy, yy, xe, ye = gaussian_blur(products, window).unbind(dim=1)
    xx, yy = xx + 2e-5, yy + 2e-5  # a flat window determines no flow, and gets 0
    flow = torch.stack([yy * xe - xy * ye, xx * ye - xy * xe], dim=1) / (xx * yy - xy * xy)[:, None]
    return 2 * F.interpolate(flow.clamp(-1.5, 1.5), fixed.shape[2:], mode="bilinear").permute(0, 2, 3, 1)


def restore_detail(blend: Tensor, host: Tensor, guest: Tensor, amount: Tensor) -> Tensor:
    """Amplify the detail of `blend`, at two scales, toward its local amplitude in `host` and `guest`.

    Averaging two unrelated textures leaves 0.71 of their amplitude, so a plain morph is soft. Some morphing
    tools undo that, as `amount` (B, 1, 1, 1) = 1 does. A detector must not rely on softness alone.
    """
    gray = torch.stack([blend, host, guest], dim=1).mean(dim=2)  # (B, 3 images, S, S)
    for sigma, radius in ((0.9, 3), (2.2, 6)):
        smooth = gaussian_blur(gray, torch.full_like(amount, sigma), radius)
        detail, gray = gray - smooth, smooth
        amplitude = gaussian_blur(detail.abs(), torch.full_like(amount, 2 * sigma), 2 * radius) + 1e-4
        gain = (amplitude[:, 1:].mean(dim=1, keepdim=True) / amplitude[:, :1]).clamp(max=2.5)
        blend = blend + amount * (gain - 1) * detail[:, :1]
    return blend


def morph_patches(
    hosts: Tensor,
    guests: Tensor,
    host_points: Tensor,
    guest_points: Tensor,
    positions: Tensor,
    shape_alpha: Tensor,
    alpha: Tensor,
    mask: Tensor,
    refinement: Tensor,
    restoration: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return bona fide patches and morph patches, both (B, 3, S, S), that differ in the blending alone.

    If only the morph were warped, interpolation would give it away, and a detector would learn that
    shortcut. So the bona fide patch is the very host that goes into the blend, after the same warp.

    Args:
        hosts, guests: aligned square face crops (B, 3, H, H).
        host_points, guest_points: their landmarks (B, N, 2).
        positions: (B, S, S, 2), where each pixel of the patch lies in the morphed face.
        shape_alpha, alpha: (B, 1, 1, 1), the guest's weight in the shape and in the colors.
        mask: (B, 1, S, S), where to blend: all ones for a whole-frame morph.
        refinement: (B, 1, 1, 1), the fraction of `estimate_flow` to apply. It removes ghosts, as dense landmarks do.
        restoration: (B, 1, 1, 1), the `amount` of `restore_detail`.
    """
    points = torch.lerp(host_points, guest_points, shape_alpha[:, 0])
    host_to_guest = interpolate_displacements(points, guest_points - host_points, positions)
    host = sample_images(hosts, positions - shape_alpha * host_to_guest)
    guest_positions = positions + (1 - shape_alpha) * host_to_guest
    # Warp the guest's positions rather than its pixels, so that it too is interpolated only once.
    flow = refinement * estimate_flow(host, sample_images(guests, guest_positions, "bilinear"))
    guest = sample_images(guests, warp(guest_positions.permute(0, 3, 1, 2), flow).permute(0, 2, 3, 1))
    blend = restore_detail(torch.lerp(host, guest, alpha), host, guest, restoration)
    return host.clamp(0, 1), splice(blend, host, mask).clamp(0, 1)


def make_random_morphs(
    hosts: Tensor,
    guests: Tensor,
    host_points: Tensor,
    guest_points: Tensor,
    positions: Tensor,
    face: Tensor,
    difficulty: float,
) -> tuple[Tensor, Tensor]:
    """`morph_patches` by a random method for each pair, since the attacker's tool is unknown.

    `face` (B, 2, S, S) is `positions` in the face coordinates of `compute_face_mask`. `difficulty` scales the
    probability of the three methods that leave the fewest artifacts, which take a long run to learn.
    """

    def draw_uniform(low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(len(hosts), 1, 1, 1, device=hosts.device).uniform_(low, high)

    # A *self-morph* blends a face with a slightly displaced copy. It has ghosts, and nothing else that is new.
    is_self = (draw_uniform() < 0.1 * difficulty) | (hosts == guests).flatten(1).all(dim=1).view(-1, 1, 1, 1)
    guests, guest_points = torch.where(is_self, hosts, guests), torch.where(is_self[:, 0], host_points, guest_points)
    landmark_error = hosts.shape[-1] * torch.where(is_self, draw_uniform(0.005, 0.015), draw_uniform(0, 0.004))
    splice_mask = compute_face_mask(face[:, :1], face[:, 1:], draw_uniform(0.95, 1.35), draw_uniform(0.1, 0.3))
    return morph_patches(
        hosts,
        guests,
        host_points,
        guest_points + landmark_error[:, 0] * torch.randn_like(guest_points),
        positions,
        shape_alpha=draw_uniform(-0.1, 0.6),
        alpha=draw_uniform(0.3, 0.6),
        mask=torch.where(draw_uniform() < 0.4, splice_mask, 1),
        refinement=((draw_uniform() < 0.5 * difficulty) & ~is_self).float(),
        restoration=(draw_uniform() < 0.4 * difficulty) * draw_uniform(0.4, 1.4),
    )


def find_look_alikes(points: Tensor, thumbnails: Tensor, subjects: Tensor, schemes: Tensor, count: int = 16) -> Tensor:
    """For each of n faces, the indices (n, count) of the nearest faces by shape and color.

    Morphs of random pairs have strong ghosts, and drift toward the average face: any unusual face would then
    pass as bona fide. A partner is of another of the `subjects` (n,), in the same of the landmark `schemes`
    (n,). Where there are too few, a face is its own partner.
    """
    parts = [part.flatten(1) - part.flatten(1).mean(dim=0) for part in (points, thumbnails)]
    features = torch.cat([part / part.norm(dim=1).mean().clamp(min=1e-6) for part in parts], dim=1)
    partners = []
    for block in torch.arange(len(features)).split(1024):  # all n x n distances might not fit in memory
        is_excluded = (subjects[block, None] == subjects) | (schemes[block, None] != schemes)
        distances = torch.cdist(features[block], features).masked_fill(is_excluded, math.inf)
        distances, nearest = distances.topk(min(count, len(features)), largest=False)
        partners.append(torch.where(distances.isfinite(), nearest, block[:, None]))
    return torch.cat(partners)


def balance_sources(sources: Tensor) -> Tensor:
    """The relative probability (n,) with which each face is drawn as a host, given its dataset's index (n,).

    Each dataset adds a camera and a population. Drawn by image, a large one would dominate. Drawn by dataset,
    a small one would be memorized. Between the two, a dataset's probability goes with the square root of its size.
    """
    return torch.bincount(sources)[sources] ** -0.5
