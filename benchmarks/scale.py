"""Train one epoch on a mock set of SMDD's shape, to see time and memory grow: python -m benchmarks.scale 4000"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import train
from lab import demo, photos

if __name__ == "__main__":
    count, rng = int(sys.argv[1]), np.random.default_rng(0)
    face = np.array(photos.Framing(224).crop_face(*demo.portrait(1), 224)[0])  # a crop without a face is refused
    with tempfile.TemporaryDirectory() as directory:
        for i in range(count):
            split, hub = ("t", i % 5) if i % 10 else ("e", 5)
            is_morph = rng.random() < 15 / 40
            name = f"m15k_{split}/morphed_img{i:06}_img90000{hub}" if is_morph else f"os25k_bf_{split}/img{i:06}"
            (path := Path(directory, "smdd", f"{name}.jpg")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(face // 2 + rng.integers(0, 16, face.shape, np.uint8)).save(path)
        flags = "--mode pwmad --data smdd --cropped --init scratch --epochs 1 --patch 32 --augment 0 --test-on digital"
        start_time, environment = time.perf_counter(), os.environ | {"NANOMAD_CACHE": f"{directory}/cache"}
        command = [sys.executable, "-u", str(train.__file__), *flags.split()]
        with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or []:
                if line.startswith("Training on"):
                    print(f"{count} files: loaded in {time.perf_counter() - start_time:.0f} s")
        crops = sum(path.stat().st_size for path in Path(directory, "cache").rglob("*")) / 1e9
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        print(f"{crops:.1f} GB of crops; done in {time.perf_counter() - start_time:.0f} s; peak memory {peak:.1f} GB")
        raise SystemExit(process.returncode)
